#include "record.h"

#include <cstdio>
#include <cstdlib>
#include <string>

#include "shim.h"
// The kernels' own division of the work, so that the counts cannot drift from it.
#include "../../kernels/attention_work.cuh"

namespace record {
namespace {

FILE* file() {
    static FILE* const opened =
        getenv("CUDA_SIM_RECORD") ? fopen(getenv("CUDA_SIM_RECORD"), "w") : nullptr;
    return opened;
}

void field(const char* name, size_t value) { fprintf(file(), ", \"%s\": %zu", name, value); }

// No routing has run, so each of a few items is taken to have its own expert.
void count_products(const Products& products) {
    size_t bytes = 0;
    for (const Product& p : products.list)
        bytes += p.matrix_bytes * (p.tiles ? p.rows * p.parts : p.parts);
    field("rows", products.list[0].rows);
    field("bytes", bytes);
}

AttendShape shape_of(const std::string& kernel) {
    for (const AttendShape& shape : {SHAPE_64, SHAPE_64_Q8_0, SHAPE_128, SHAPE_128_Q8_0, SHAPE_192,
                                     SHAPE_256, SHAPE_256_Q8_0, SHAPE_576, SHAPE_576_Q8_0}) {
        if (kernel == "attend_" + std::to_string(shape.key) + (shape.is_q8_0 ? "_q8_0" : ""))
            return shape;
    }
    sim::fail("an attention kernel of no known shape");
}

// `rounds` counts each time that a warp goes through the kernel's inner loop with its MMAs, and
// `pairs` each query with a position that it attends to.
void count_attention(const AttendArguments& a, AttendShape shape, sim::Dim3 grid) {
    size_t all_tiles = 0, rounds = 0, pairs = 0;
    int longest = 0;
    for (unsigned i = 0; i < grid.x * grid.y * grid.z; i++) {
        blockIdx = {i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y};
        const AttendWork work(a, shape.queries);
        int tiles = 0;
        for (int at = work.first; at < work.end; at = after_tile(a, at, shape.tokens)) tiles++;
        longest = max(longest, tiles);
        all_tiles += tiles;
        rounds += size_t(tiles) * divide_up(work.queries, MMA_ROWS) * shape.parts;
    }
    for (int row = 0; row < a.row_tiles[grid.x]; row++)
        pairs += size_t(a.heads) * max(0, min(visible_count(a.paging, row), a.end) - a.start);
    field("rounds", rounds);
    field("pairs", pairs);
    field("longest", longest);
    field("bytes", all_tiles * shape.tokens * a.paging.row_bytes / a.kv_heads);
}

// Zipf's law, under which six tokens have 95% of the probability. All rows are alike, so drafts
// are mostly accepted.
void make_peaked_logits(const ShortlistArguments& a, unsigned rows) {
    float* logits = const_cast<float*>(a.logits);
    for (size_t rank = 0; rank < a.vocabulary; rank++)
        logits[rank * 7919 % a.vocabulary] = 18.0f - 2.2f * logf(rank + 1);
    for (size_t row = 1; row < rows; row++)
        memcpy(logits + row * a.vocabulary, logits, a.vocabulary * sizeof(float));
}

}  // namespace

bool is_on() { return file(); }

void event(const char* name, size_t bytes) {
    if (!is_on()) return;
    fprintf(file(), "{\"event\": \"%s\", \"bytes\": %zu}\n", name, bytes);
    fflush(file());
}

bool launch(const sim::Kernel& kernel, sim::Dim3 grid, unsigned threads, unsigned shared_bytes,
            const void* arguments) {
    if (!is_on()) return true;
    const std::string name = kernel.name;
    fprintf(file(), "{\"event\": \"%s\"", kernel.name);
    field("threads", threads);
    field("shared_bytes", shared_bytes);
    if (name.starts_with("matvec_") || name.starts_with("gemm_")) {
        count_products(*static_cast<const Products*>(arguments));
    } else if (name.starts_with("attend_")) {
        count_attention(*static_cast<const AttendArguments*>(arguments), shape_of(name), grid);
    } else if (name.starts_with("expand")) {
        const auto& a = *static_cast<const ExpandArguments*>(arguments);
        const size_t warps = a.heads * (a.nope_dim + a.value_width) / 16;
        field("rounds", warps * divide_up(a.end - a.start, SHAPE_576.tokens));
    } else if (name == "mix_streams") {
        const auto& a = *static_cast<const BoundaryArguments*>(arguments);
        field("bytes", a.projection ? sizeof(float) * GATES * STREAMS * a.hidden : 0);
    } else if (name == "route") {
        const auto& a = *static_cast<const RouteArguments*>(arguments);
        field("bytes", sizeof(float) * a.expert_count * a.hidden);
    } else if (name == "find_peaks") {
        make_peaked_logits(*static_cast<const ShortlistArguments*>(arguments), grid.y);
        field("rows", grid.y);
    }
    fputs("}\n", file());
    // What the host does next depends on these.
    return name == "find_peaks" || name == "shortlist" || name == "best_tokens";
}

}  // namespace record
