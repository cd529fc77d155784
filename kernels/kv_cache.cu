// The kernels that write to paged storage: the KV cache, and a convolution's earlier inputs.
#include "kv_cache.cuh"

// Writes a row's [keys | values] to its cache row as f16 or Q8_0, with RMSNorm (for MLA's latent)
// and RoPE fused in. It moves little data, so latency bounds it.
//
// Attention multiplies the values of masked positions by zero, so a NaN or an infinity there would
// spread to earlier rows. Such a number is stored as 0, and the row's last key column becomes NaN.
// That fails exactly the rows that attend to this one.
//
// Grid: [rows, 1 or 2]. A row's second block runs the unrelated RMSNorm in `a.beside`.
KERNEL(store_cache, ROW_THREADS, StoreArguments) {
    const size_t row = blockIdx.x;
    if (blockIdx.y == 1) return norm_row(a.beside, row);
    const int key_width = a.keys.x_row_step, width = a.paging.cache_width;
    const float* keys = a.keys.x + row * key_width;
    const float scale = a.keys.weight ? inverse_rms(a.keys, keys) : 0.0f;
    const auto normed = [&](int column) {
        return column < a.keys.width ? keys[column] * (scale * a.keys.weight[column])
                                     : keys[column];
    };
    bool is_spoilt = false;
    const auto value = [&](int column) {
        const float x = column < key_width
                            ? rotated(a.rotation, normed, column, relative_position(a.paging, row))
                            : a.values[row * (width - key_width) + column - key_width];
        const bool fits_f16 = fabsf(x) < 65000.0f;
        is_spoilt |= !fits_f16;
        return fits_f16 ? x : 0.0f;
    };
    char* out = cache_row(a.paging, cache_index(a.paging, row, a.paging.positions[row]));
    if (a.paging.is_q8_0) {
        for (int group = warp(); group < width / GROUP; group += warps()) {
            const float x = value(group * GROUP + lane());
            const float step = max_lanes(fabsf(x), WARP) / 127.0f;
            char* block = out + group * Q8_0_BYTES;
            if (lane() == 0)
                *reinterpret_cast<uint16_t*>(block) = uint16_t(pack_halves(step, 0.0f));
            block[2 + lane()] = char(step > 1e-30f ? __float2int_rn(x / step) : 0);
        }
    } else {
        for (int i = threadIdx.x; i < width / 2; i += ROW_THREADS)
            reinterpret_cast<uint32_t*>(out)[i] = pack_halves(value(2 * i), value(2 * i + 1));
    }
    if (__syncthreads_count(is_spoilt) && threadIdx.x == 0) {
        constexpr uint16_t F16_NAN = 0x7fff;
        const int last = key_width - 1;
        *reinterpret_cast<uint16_t*>(
            out + (a.paging.is_q8_0 ? last / GROUP * Q8_0_BYTES : 2 * last)) = F16_NAN;
    }
}

// A causal depthwise convolution with three taps, added to `x` in place. See `Backend::convolve`.
//
// A thread takes one channel through all the rows in order, so this serial loop bounds the speed.
// Rows cannot run in parallel, since the inputs are kept in a ring, where a later row may overwrite
// an earlier one's. Grid: [tiles of channels].
KERNEL(convolve, ROW_THREADS, ConvolveArguments) {
    const int channel = blockIdx.x * ROW_THREADS + threadIdx.x, channels = a.paging.cache_width;
    if (channel >= channels) return;
    const float taps[3] = {a.taps[channel], a.taps[channels + channel],
                           a.taps[2 * channels + channel]};
    float earlier[2] = {};
    const auto load = [&](int row) { return a.x[size_t(row) * a.x_row_step + channel]; };
    in_batches<16>(0, 1, a.rows, load, [&](int row, float x) {
        const auto input = [&](int back) -> float& {
            const int index = cache_index(a.paging, row, a.paging.positions[row] - back);
            return reinterpret_cast<float*>(cache_row(a.paging, index))[channel];
        };
        if (row == 0 || a.paging.tables[row] != a.paging.tables[row - 1]) {
            if (relative_position(a.paging, row) >= 2) earlier[0] = input(2);
            if (relative_position(a.paging, row) >= 1) earlier[1] = input(1);
        }
        input(0) = x;
        if (relative_position(a.paging, row) >= 2) {
            a.x[size_t(row) * a.x_row_step + channel] =
                fmaf(taps[2], x, fmaf(taps[1], earlier[1], fmaf(taps[0], earlier[0], x)));
        }
        earlier[0] = earlier[1], earlier[1] = x;
    });
}
