//! Each kernel against its scalar twin, at awkward sizes, on every processor layer that can run here.

use fastrand::Rng;
use half::f16;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{
    backend::{
        PAGE_TOKENS,
        host::{History, Rows},
        reference,
        rowwise::sigmoid,
    },
    fixtures::assert_close,
    quant::{
        Format,
        testing::{random_matrix, random_values},
    },
    weights::HostMatrix,
};

fn all_kernels() -> impl Iterator<Item = Box<dyn Kernels>> {
    InstructionSet::available().map(|set| set.kernels().unwrap())
}

fn codes(block: &Q8Block) -> [i8; 32] {
    bytemuck::cast(block.quads)
}

fn check_multiply(matrix: &HostMatrix, x: &Rows, picked: &[u32], column: usize) {
    let weights = Rows::new(matrix.to_f32(), matrix.columns);
    for kernels in all_kernels() {
        let mut blocks = vec![Q8Block::default(); x.values().len() / 32];
        kernels.quantize(x.values(), &mut blocks);
        let rounded =
            blocks.iter().flat_map(|block| codes(block).map(|code| block.scale * f32::from(code)));
        let seen =
            if matrix.format.is_quantized() { &Rows::new(rounded.collect(), x.width()) } else { x };

        let packed = Packed::new(std::slice::from_ref(matrix), kernels.lanes()).unwrap();
        let mut out = vec![f32::NAN; picked.len() * matrix.rows];
        let input = Input { floats: x, blocks: &blocks, rows: picked, column };
        kernels.multiply(
            packed.panels(0, 0..matrix.rows),
            input,
            Window::new(&mut out, matrix.rows),
        );
        for (out, &row) in out.chunks(matrix.rows).zip(picked) {
            for (output, &actual) in out.iter().enumerate() {
                let terms = weights.row(output).iter().zip(&seen.row(row as usize)[column..]);
                let terms = terms.map(|(&w, &x)| f64::from(w) * f64::from(x));
                let (sum, size) =
                    terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                assert_close(
                    &[actual],
                    &[sum as f32],
                    4e-6 * size as f32,
                    (kernels.name(), matrix.format),
                );
            }
        }
    }
}

#[test]
fn the_largest_codes_do_not_overflow() {
    for (format, ..) in Format::ALL.into_iter().filter(|(format, ..)| format.is_quantized()) {
        for (fill, sign) in
            [0xff, 0x80, 0x7f, 0x00].into_iter().flat_map(|fill| [(fill, 1.0), (fill, -1.0)])
        {
            let mut block = vec![fill; format.block_bytes()];
            let scales: &[usize] = match format {
                Format::Q4K => &[0, 2],
                Format::Q6K => &[208],
                _ => &[0],
            };
            scales
                .iter()
                .for_each(|&at| block[at..at + 2].copy_from_slice(&f16::ONE.to_le_bytes()));
            let matrix =
                HostMatrix { format, rows: 1, columns: format.block_len(), bytes: block.into() };
            check_multiply(&matrix, &Rows::new(vec![sign * 127.0; 256], 256), &[0], 0);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn multiply_equals_a_dot_product_of_the_dequantized_values(
        seed: u64, format in 0..Format::ALL.len(), outputs in 1..90usize, blocks in 1..5usize, rows in 1..20usize, skip in 0..3usize,
    ) {
        let (rng, format) = (&mut Rng::with_seed(seed), Format::ALL[format].0);
        let matrix = random_matrix(rng, format, outputs, blocks * format.block_len().max(12));
        let width = matrix.columns.next_multiple_of(32) + 64;
        let picked: Vec<u32> = (0..rows).map(|_| rng.u32(..9)).collect();
        check_multiply(&matrix, &Rows::new(random_values(rng, 9 * width), width), &picked, 32 * skip);
    }

    #[test]
    fn quantize_rounds_to_the_nearest_of_255_levels(seed: u64, size in prop::sample::select(&[0.0f32, 1e-9, 1.0, 1e9][..])) {
        let x: Vec<f32> = random_values(&mut Rng::with_seed(seed), 32).iter().map(|x| x * size).collect();
        let scale = x.iter().fold(0.0, |max: f32, x| max.max(x.abs())) / 127.0;
        for kernels in all_kernels() {
            let mut block = [Q8Block::default()];
            kernels.quantize(&x, &mut block);
            let (block, rounded) = (block[0], codes(&block[0]).map(|code| f32::from(code) * scale));
            assert_eq!(block.scale, scale);
            assert_close(&rounded, &x, 0.5001 * scale, kernels.name());
            let [low, high] = [&rounded[..16], &rounded[16..]].map(|half| -half.iter().sum::<f32>());
            let sums = [block.minus_half_sums[0], block.minus_half_sums[1], block.minus_sum];
            assert_close(&sums, &[low, high, low + high], 1e-3 * scale, kernels.name());
        }
    }

    #[test]
    fn swiglu_equals_its_definition(seed: u64, len in 1..70usize, size in 0.1..100.0f32) {
        let rng = &mut Rng::with_seed(seed);
        let gate: Vec<f32> = random_values(rng, len).iter().map(|x| x * size).collect();
        let up = random_values(rng, len);
        for kernels in all_kernels() {
            let mut out = gate.clone();
            kernels.swiglu(&mut out, &up);
            for ((&actual, &gate), up) in out.iter().zip(&gate).zip(&up) {
                let expected = gate * sigmoid(gate) * up;
                assert_close(&[actual], &[expected], 1e-6 * expected.abs() + 1e-30, kernels.name());
            }
        }
    }

    #[test]
    fn attend_equals_the_reference_whatever_lies_in_unused_rows(
        seed: u64, heads in 1..=MAX_HEADS, key in 1..8usize, value in 1..8usize, first in 0..2usize, len in 1..70usize, scale in 0.05..2.0f32,
    ) {
        let (rng, width) = (&mut Rng::with_seed(seed), 160);
        let (key, value) = (16..16 + 16 * key, 32..32 + 16 * value);
        let history = History { pages: &[3, 0, 4, 1, 2], positions: first..first + len };
        let mut cache = vec![f16::NAN; 5 * PAGE_TOKENS * width];
        for position in history.positions.clone() {
            let row = &mut cache[history.cache_row(position) * width..][..width];
            row.iter_mut().zip(random_values(rng, width)).for_each(|(cached, x)| *cached = f16::from_f32(x));
        }
        let queries = random_values(rng, heads * key.len());
        let wide = Rows::new(cache.iter().map(|x| x.to_f32()).collect(), width);
        let twin = |query| reference::attend(query, scale, &wide, &history, key.clone(), value.clone());
        let expected: Vec<f32> = queries.chunks(key.len()).flat_map(twin).collect();
        let head = CachedHead { cache: &cache, width, key, value, history };
        for kernels in all_kernels() {
            let mut out = vec![f32::NAN; expected.len()];
            kernels.attend(&head, &queries, scale, &mut out);
            assert_close(&out, &expected, 1e-4, kernels.name());
        }
    }
}
