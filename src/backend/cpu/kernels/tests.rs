//! Each kernel against a scalar definition, at awkward sizes, on every instruction set that this
//! processor has.

use fastrand::Rng;
use half::{bf16, f16};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    activations::{HEADROOM_SUM, Q8Block, Rounding},
    attention::{Layout, Query, Results, splits},
    q8_tile::Q8Tile,
    *,
};
use crate::{
    backend::{
        PAGE_TOKENS,
        cpu::view::MatrixView,
        host::{KvSpan, Rows},
        reference,
        scalar::sigmoid,
    },
    fixtures::assert_close,
    quant::{
        Format,
        testing::{random_matrix, random_values, values_with_outliers},
    },
    weights::HostMatrix,
};

fn all_kernels() -> impl Iterator<Item = Box<dyn Kernels>> {
    InstructionSet::available().map(|set| set.kernels().unwrap())
}

fn codes(block: &Q8Block) -> [i8; 32] {
    bytemuck::cast(block.quads)
}

/// A tile's values, row after row.
fn dequantized(tile: Q8Tile, rows: usize, order: [usize; 16]) -> Vec<f32> {
    let (mut values, groups) = (vec![0.0; 32 * tile.blocks.len()], tile.blocks.len() / rows);
    let blocks = tile.blocks.iter().enumerate().map(|(i, block)| (block, i % rows, i / rows));
    let remainders = tile.remainders.iter().map(|r| (&r.block, r.row as usize, r.group as usize));
    for (block, row, group) in blocks.chain(remainders) {
        for (i, code) in codes(block).into_iter().enumerate() {
            values[32 * (row * groups + group) + i / 16 * 16 + order[i % 16]] +=
                block.scale * f32::from(code);
        }
    }
    values
}

struct StepOrder;

impl LayoutVisitor for StepOrder {
    type Output = [usize; 16];

    fn with<L: BlockLayout>(self, _: L) -> [usize; 16] {
        L::STEP_ORDER
    }
}

/// Returns the products, and the activations after any quantisation by the kernel.
fn multiply(kernels: &dyn Kernels, packed: &Packed, x: &Rows) -> (Rows, Rows) {
    let (gemm, mut prepared, mut seen) = (kernels.gemm(packed.packing), vec![], vec![]);
    let order = match packed.packing {
        Packing::Plain(format) if format.is_quantized() => with_layout(format, StepOrder),
        _ => std::array::from_fn(|i| i),
    };
    for rows in even_runs(0..x.rows(), gemm.tile_rows(x.rows())) {
        let rows = Vec::from_iter(rows.map(|row| x.row(row)));
        let mut tile = vec![0; rows.len() * gemm.row_words(x.width())];
        gemm.prepare(&rows, &[], &mut tile);
        if gemm.row_words(x.width()) == x.width() {
            seen.extend(rows.concat());
        } else {
            seen.extend(dequantized(Q8Tile::read(&tile, rows.len(), x.width()), rows.len(), order));
        }
        prepared.extend(tile);
    }
    let mut out = Rows::new(vec![f32::NAN; x.rows() * packed.outputs], packed.outputs);
    gemm.multiply(packed.panels(0, 0..packed.outputs), &prepared, MatrixView::from(&mut out));
    (out, Rows::new(seen, x.width()))
}

fn check_multiply(matrix: &HostMatrix, x: &[f32]) {
    let (weights, stack) = (matrix.to_f32(), std::slice::from_ref(matrix));
    for kernels in all_kernels() {
        for packed in
            [Packed::plain(stack, kernels.lanes()), Packed::smallest(stack, kernels.lanes())]
        {
            let (mut packed, rows) = (packed.unwrap(), Rows::new(x.into(), matrix.columns));
            let [(out, seen), (sequential, _)] =
                [ReadOrder::MultiStream, ReadOrder::Sequential { prefetches_lone_rows: true }].map(
                    |read_order| {
                        packed.read_order = read_order;
                        multiply(&*kernels, &packed, &rows)
                    },
                );
            let context = (kernels.name(), packed.packing);
            assert_eq!(out.values(), sequential.values(), "{context:?}");
            for (x, seen) in x.chunks(32).zip(seen.values().chunks(32)) {
                let largest = x.iter().fold(0.0, |max: f32, x| max.max(x.abs()));
                assert_close(seen, x, largest / 66.0, context);
            }
            for row in 0..out.rows() {
                for (&actual, weights) in out.row(row).iter().zip(weights.chunks(matrix.columns)) {
                    let terms = weights.iter().zip(seen.row(row));
                    let terms = terms.map(|(&w, &x)| f64::from(w) * f64::from(x));
                    let (sum, size) =
                        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                    assert_close(&[actual], &[sum as f32], 4e-6 * size as f32, context);
                }
            }
        }
    }
}

#[test]
fn the_smallest_formats_stay_within_a_twentieth_of_their_size_in_the_file() {
    for format in Format::all().filter(|format| format.lattice().is_some()) {
        let matrix = random_matrix(&mut Rng::with_seed(1), format, 32, 512);
        let most = matrix.bytes.len() * 21 / 20;
        assert!(packed_bytes(format, 32 * 512) <= most, "{format}");
        for kernels in all_kernels() {
            let packed = kernels.pack(std::slice::from_ref(&matrix)).unwrap();
            assert_eq!(packed.bytes_for(32), packed_bytes(format, 32 * 512), "{format}");
        }
    }
}

#[test]
fn slim_bf16_keeps_every_weight_to_the_bit() {
    let rng = &mut Rng::with_seed(1);
    let mut weights: Vec<bf16> =
        random_values(rng, 203 * 64).into_iter().map(bf16::from_f32).collect();
    for odd in [0.0, -0.0, 1e-39, -1e-30, 1e-12, 3e38, -70_000.0].repeat(3) {
        let at = rng.usize(..weights.len());
        weights[at] = bf16::from_f32(odd);
    }
    let bytes = bytemuck::cast_slice(&weights).to_vec().into();
    let matrix = HostMatrix { format: Format::Bf16, rows: 203, columns: 64, bytes };
    for kernels in all_kernels() {
        let packed = Packed::smallest(std::slice::from_ref(&matrix), kernels.lanes()).unwrap();
        println!("{} kernels", kernels.name());
        assert_eq!(packed.packing, Packing::SlimBf16);
        for column in 0..64 {
            let unit = Rows::new((0..64).map(|i| f32::from(i == column)).collect(), 64);
            let expected = Vec::from_iter(weights[column..].iter().step_by(64).map(|w| w.to_f32()));
            assert_eq!(multiply(&*kernels, &packed, &unit).0.values(), expected);
        }
    }
}

#[test]
fn bf16_with_exponents_all_over_stays_plain() {
    let bytes = Vec::from_iter((0..=255).flat_map(|high| [0, high % 64])).into();
    let matrix = HostMatrix { format: Format::Bf16, rows: 4, columns: 64, bytes };
    assert_eq!(Packed::smallest(&[matrix], 8).unwrap().packing, Packing::Plain(Format::Bf16));
}

#[test]
fn a_sketch_follows_its_matrix() {
    let rng = &mut Rng::with_seed(1);
    let (matrix, x) =
        (random_matrix(rng, Format::F32, 1001, 192), Rows::new(random_values(rng, 192), 192));
    for kernels in all_kernels() {
        let exact = kernels.pack(std::slice::from_ref(&matrix)).unwrap();
        let sketch = Packed::sketch(&matrix, kernels.lanes()).unwrap().unwrap();
        let [exact, rough] = [exact, sketch].map(|packed| multiply(&*kernels, &packed, &x).0);
        let pairs = exact.values().iter().zip(rough.values());
        let (error, size) =
            pairs.fold((0.0, 0.0), |(e, s), (a, b)| (e + (a - b).powi(2), s + a * a));
        // The best uniform 2-bit quantiser of a Gaussian has a relative squared error of 0.119.
        assert!(error / size < 0.14, "{}: {}", kernels.name(), error / size);
    }
}

#[test]
fn the_largest_codes_do_not_overflow() {
    for format in Format::all().filter(|format| format.is_quantized()) {
        for (fill, sign) in
            [0xff, 0x80, 0x7f, 0x00].into_iter().flat_map(|fill| [(fill, 1.0), (fill, -1.0)])
        {
            let mut block = vec![fill; format.block_bytes()];
            format.set_factor(&mut block, 1.0);
            let matrix =
                HostMatrix { format, rows: 1, columns: format.block_len(), bytes: block.into() };
            check_multiply(&matrix, &vec![sign * 127.0; matrix.columns]);
        }
    }
}

#[test]
fn an_outlier_does_not_cost_its_neighbours_their_precision() {
    let rng = &mut Rng::with_seed(1);
    let mut x = random_values(rng, 3 * 512);
    for (at, outlier) in [(0, 150.0), (700, -150.0), (1023, 150.0), (1100, 150.0)] {
        x[at] = outlier;
    }
    let x = Rows::new(x, 512);
    for format in [Format::Q4K, Format::Q6K, Format::Q8_0, Format::Iq4Nl] {
        let matrix = random_matrix(rng, format, 20, 512);
        check_multiply(&matrix, x.values());
        for kernels in all_kernels() {
            let packed = kernels.pack(std::slice::from_ref(&matrix)).unwrap();
            // With one block alone, the step beside an outlier would be 150 / 127.
            assert_close(multiply(&*kernels, &packed, &x).1.values(), x.values(), 0.03, format);
        }
    }
}

#[test]
fn a_tile_has_room_for_the_most_outliers_that_rows_can_have() {
    let (order, rounding) = (std::array::from_fn(|i| i), Rounding { zero: 0, has_headroom: false });
    for groups in 1..40 {
        for large in 0..=groups {
            let row = Vec::from_iter((0..32 * groups).map(|i| f32::from(i / 32 < large)));
            let mut words = vec![0; 2 * Q8Tile::row_words(row.len())];
            Q8Tile::write(&mut words, &[&row, &row], &[], order, rounding);
            let count = Q8Tile::read(&words, 2, row.len()).remainders.len();
            // Where the two sides are equal, rounding decides.
            if 7 * large != 4 * groups {
                assert_eq!(count, if 7 * large < 4 * groups { 2 * large } else { 0 });
            }
        }
    }
}

#[test]
fn a_bulk_row_gets_remainders_only_for_its_greatest_outliers() {
    let mut row = vec![1.0; 64 * 32];
    (row[5 * 32], row[9 * 32]) = (4.0, 40.0);
    let mut words = vec![0; 2 * Q8Tile::row_words(row.len())];
    let (order, rounding) = (std::array::from_fn(|i| i), Rounding { zero: 0, has_headroom: false });
    Q8Tile::write(&mut words, &[&row, &row], &[true, false], order, rounding);
    let remainders = Q8Tile::read(&words, 2, row.len()).remainders.iter();
    assert_eq!(Vec::from_iter(remainders.map(|r| (r.group, r.row))), [(5, 1), (9, 0), (9, 1)]);
}

#[test]
fn splits_cover_a_context_with_whole_chunks_and_grow_with_it() {
    let all = Vec::from_iter(splits(100_000));
    assert!(
        all[0].start == 0
            && all.array_windows().all(|[a, b]| a.end == b.start && a.len() <= b.len())
    );
    assert!(all.iter().all(|split| split.len().is_multiple_of(attention::CHUNK_TOKENS)));
    assert!(all[all.len() - 1].contains(&99_999) && all.len() == 81);
}

#[test]
fn the_bulk_kernel_multiplies_by_activations_rounded_to_bf16() {
    let rng = &mut Rng::with_seed(1);
    for (rows, outputs, inputs) in [(1, 5, 4), (3, 33, 384), (8, 16, 388), (21, 70, 1000)] {
        let mut weights =
            Vec::from_iter(random_values(rng, outputs * inputs).into_iter().map(bf16::from_f32));
        weights[inputs - 1] = bf16::from_f32(70_000.0);
        let bytes = bytemuck::cast_slice(&weights).to_vec().into();
        let stack = [HostMatrix { format: Format::Bf16, rows: outputs, columns: inputs, bytes }];
        let x = Rows::new(random_values(rng, rows * inputs), inputs);
        for kernels in all_kernels() {
            for packed in
                [Packed::plain(&stack, kernels.lanes()), Packed::smallest(&stack, kernels.lanes())]
            {
                let packed = packed.unwrap();
                let Some(gemm) = kernels.bulk_gemm(packed.packing) else { continue };
                let (mut prepared, mut out) =
                    (Vec::new(), Rows::new(vec![f32::NAN; rows * outputs], outputs));
                for tile in even_runs(0..rows, gemm.tile_rows(rows)) {
                    let mut words = vec![0; tile.len() * gemm.row_words(inputs)];
                    gemm.prepare(&Vec::from_iter(tile.map(|row| x.row(row))), &[], &mut words);
                    prepared.extend(words);
                }
                gemm.multiply(packed.panels(0, 0..outputs), &prepared, MatrixView::from(&mut out));
                for (i, &actual) in out.values().iter().enumerate() {
                    let terms = weights[i % outputs * inputs..].iter().zip(x.row(i / outputs));
                    let terms = terms.map(|(w, &x)| w.to_f64() * bf16::from_f32(x).to_f64());
                    let (sum, size) =
                        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                    assert_close(
                        &[actual],
                        &[sum as f32],
                        4e-6 * size as f32,
                        (packed.packing, rows),
                    );
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn multiply_equals_a_dot_product_of_the_dequantized_values(
        seed: u64, format in prop::sample::select(Vec::from_iter(Format::all())), outputs in 1..90usize, blocks in 1..5usize, rows in 1..40usize,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let matrix = random_matrix(rng, format, outputs, blocks * format.block_len().max([12, 72][seed as usize % 2]).next_multiple_of(format.block_len()));
        check_multiply(&matrix, &values_with_outliers(rng, rows * matrix.columns));
    }

    #[test]
    fn a_row_with_outliers_has_the_same_product_alone_and_in_a_batch(
        seed: u64, format in prop::sample::select(&[Format::Q4K, Format::Q6K, Format::Q8_0, Format::Iq4Nl][..]), rows in 2..20usize,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let (matrix, x) = (random_matrix(rng, format, 20, 256), Rows::new(values_with_outliers(rng, rows * 256), 256));
        let row = rng.usize(..rows);
        for kernels in all_kernels() {
            let packed = kernels.pack(std::slice::from_ref(&matrix)).unwrap();
            let alone = multiply(&*kernels, &packed, &Rows::new(x.row(row).into(), 256)).0;
            assert_eq!(multiply(&*kernels, &packed, &x).0.row(row), alone.values(), "{}", kernels.name());
        }
    }

    #[test]
    fn activations_are_rounded_to_the_finest_levels_that_cannot_overflow(seed: u64, has_headroom: bool, size in prop::sample::select(&[0.0f32, 1e-9, 1.0, 1e9][..])) {
        let x: Vec<f32> = random_values(&mut Rng::with_seed(seed), 32).iter().map(|x| x * size).collect();
        let block = Q8Block::of(&x.as_chunks().0[0], Rounding { zero: 3, has_headroom });
        let codes = codes(&block).map(i32::from);
        assert_close(&codes.map(|code| code as f32 * block.scale), &x, 0.5001 * block.scale, "rounded");
        let [low, high] = [&codes[..16], &codes[16..]].map(|half| half.iter().sum::<i32>());
        assert_eq!((block.start, block.half_starts), (-3 * (low + high), [-3 * low, -3 * high]));
        assert_eq!(block.minus_sum, -block.scale * (low + high) as f32);

        let one_sided = |(i, sign): (usize, i32)| [0, 1, 16, 17].map(|j| (sign * codes[2 * i + j]).max(0)).iter().sum::<i32>();
        let fullest = (0..8).flat_map(|i| [(i, 1), (i, -1)]).map(one_sided).max().unwrap();
        assert!(!has_headroom || fullest <= HEADROOM_SUM);
        let is_tight = codes.iter().any(|code| code.abs() == 127) || has_headroom && fullest >= HEADROOM_SUM - 3;
        assert!(is_tight || size == 0.0);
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
        seed: u64, count in 1..40usize, key in 1..5usize, value in 1..5usize, is_latent: bool, first in 0..2usize, len in 1..220usize, scale in 0.05..2.0f32,
    ) {
        let (rng, width) = (&mut Rng::with_seed(seed), 160);
        let (key, value) = (16..16 + 16 * key, if is_latent { 16..16 + 8 * value.min(2 * key) } else { 96..96 + 16 * value });
        let mut pages = Vec::from_iter(0..14);
        rng.shuffle(&mut pages);
        let history = KvSpan { pages: &pages, is_listed: false, positions: first..first + len + 1 };
        let mut cache = vec![f16::NAN; pages.len() * PAGE_TOKENS * width];
        for position in first..first + len {
            let row = &mut cache[history.cache_row(position) * width..][..width];
            row.iter_mut().zip(random_values(rng, width)).for_each(|(cached, x)| *cached = f16::from_f32(x));
        }
        // The last position holds NaN, and only the extra query that is pushed below sees it.
        let values = random_values(rng, count * key.len());
        let head = KvHead { cache: bytemuck::cast_slice(&cache), is_q8_0: false, row_bytes: 2 * width, key, value, history, scale };
        let query = |values| Query::whole(values, head.shape(), first + rng.usize(1..=len));
        let mut queries = Vec::from_iter(values.chunks(head.key.len()).map(query));
        let wide = Rows::new(cache.iter().map(|x| x.to_f32()).collect(), width);
        let twin = |query: &Query| {
            let history = KvSpan { pages: &pages, is_listed: false, positions: first..query.visible.end };
            reference::attend(&query.parts.concat(), scale, &wide, &history, head.key.clone(), head.value.clone())
        };
        let expected: Vec<f32> = queries.iter().flat_map(twin).collect();
        queries.push(Query { visible: 0..first + len + 1, ..queries[0] });
        for kernels in all_kernels() {
            let (layout, value_len) = (Layout::new(head.shape(), kernels.lanes()), head.value.len());
            let (mut out, whole) = (vec![0.0; queries.len() * value_len], 0..first + len + 1);
            let mut results = Rows::default();
            results.reshape(queries.len().div_ceil(layout.lanes), layout.result_values());
            kernels.attend(&head, &queries, &[whole], Results::Merged(results.values_mut()));
            let mut outs = Vec::from_iter(out.chunks_mut(value_len).take(queries.len()));
            for (bundle, outs) in outs.chunks_mut(layout.lanes).enumerate() {
                kernels.finish(results.row(bundle), outs);
            }
            // The reference reads the same f16 cache. Rounding to i16 may cost about what that cache does.
            assert_close(&out[..expected.len()], &expected, 5e-3, kernels.name());
            assert!(out[expected.len()..].iter().all(|x| x.is_nan()));
        }
    }
}
