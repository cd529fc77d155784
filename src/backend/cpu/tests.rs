//! CPU ops at sizes large enough to be cut into many tasks, which the tiny test models never are.

use fastrand::Rng;

use super::*;
use crate::{
    backend::{
        HyperConnection, HyperRule, PAGE_TOKENS, Pairing, Routing, Selection, reference::Reference,
    },
    fixtures::assert_close,
    quant::{
        Format,
        testing::{quantize, random_matrix, random_values, values_with_outliers},
    },
    token::best_token,
};

/// The attention outputs of the last 80 of 1,008 positions, computed in steps of `rows`.
fn attend_deep<B>(
    mut backend: B,
    cache_format: Format,
    rows: usize,
    window: Option<usize>,
) -> Vec<f32>
where
    B: Backend<Buffer = Rows, Index = Vec<u32>, Vector = Vec<f32>>,
{
    let (rng, len) = (&mut Rng::with_seed(1), 1008);
    let heads = GroupedHeads {
        query_heads: 6,
        kv_heads: 2,
        width: 32,
        scale: 0.5,
        window,
        query_gain: None,
    };
    let rope = Rope {
        frequencies: vec![0.01; 16],
        pairing: Pairing::Halves,
        magnitude: 1.0,
        unrotated_tail: 0,
    };
    let batch = |start: usize, rows: usize| Batch {
        positions: (start as u32..).take(rows).collect(),
        tables: vec![0; rows],
        pages: (0..(len / PAGE_TOKENS) as u32).rev().collect(),
        first_position: 0,
        selection: None,
    };
    let mut cache = backend.cache(len / PAGE_TOKENS, 128, cache_format).unwrap();
    let [mut keys, values] = [(); 2].map(|()| Rows::new(random_values(rng, len * 64), 64));
    backend.store_grouped(&mut keys, &values, &rope, &batch(0, len), &mut cache);
    let (mut all, mut out) = (Vec::new(), Rows::default());
    for (start, queries) in
        (len - 80..).step_by(rows).zip(random_values(rng, 80 * 192).chunks(rows * 192))
    {
        let mut queries = Rows::new(queries.into(), 192);
        let batch = batch(start, queries.rows());
        backend.attend_grouped(&mut queries, heads, &rope, &batch, &cache, &mut out);
        all.extend(out.values());
    }
    all
}

#[test]
fn deep_attention_is_the_same_however_it_is_shared_out() {
    [None, Some(1), Some(45), Some(300), Some(960)].into_iter().for_each(check_deep_attention);
}

fn check_deep_attention(window: Option<usize>) {
    let (exact, plain_q8_0) = (
        attend_deep(Reference, Format::F32, 80, window),
        attend_deep(Reference, Format::Q8_0, 80, window),
    );
    let error =
        |out: &[f32]| out.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    for format in [Cpu::CACHE_FORMAT, Format::Q8_0] {
        for set in InstructionSet::available() {
            let run = |threads, rows| {
                attend_deep(Cpu::new(threads, Some(set)).unwrap(), format, rows, window)
            };
            let whole = run(1, 80);
            if format == Format::Q8_0 {
                // The CPU rotates before it rounds, so it errs elsewhere than the reference. With no
                // large columns to spread, it errs about as much.
                assert!(
                    error(&whole) < 1.2 * error(&plain_q8_0),
                    "{set:?}: {} and {}",
                    error(&whole),
                    error(&plain_q8_0)
                );
            } else {
                assert_close(&whole, &exact, 1e-2, set);
            }
            for (threads, rows) in [(1, 1), (2, 5), (1, 50), (7, 80), (7, 1)] {
                assert!(
                    run(threads, rows) == whole,
                    "{set:?}, {format:?}, {threads} threads, {rows} rows"
                );
            }
        }
    }
}

/// MLA's outputs for the last 200 of 1,200 positions, computed in steps of `rows`. Two runs of those
/// are bulk rows. As in trained models, the keys' part with RoPE dwarfs their latents.
fn attend_latent<B>(mut backend: B, cache_format: Format, rows: usize) -> Vec<f32>
where
    B: Backend<Buffer = Rows, Index = Vec<u32>, Vector = Vec<f32>>,
{
    let (rng, len) = (&mut Rng::with_seed(1), 1200);
    let [absorb, expand] = [(96, 24), (40, 96)].map(|(rows, columns)| {
        Vec::from_iter((0..3).map(|_| random_matrix(rng, Format::F32, rows, columns)))
    });
    let heads = LatentHeads {
        up_projection: backend.load_up_projection(&absorb, &expand).unwrap(),
        absorb: backend.load_matrix(&absorb).unwrap(),
        expand: backend.load_matrix(&expand).unwrap(),
        scale: 0.3,
    };
    let rope = Rope {
        frequencies: vec![0.01; 16],
        pairing: Pairing::Halves,
        magnitude: 1.0,
        unrotated_tail: 0,
    };
    let batch = |start: usize, rows: usize| Batch {
        positions: (start as u32..).take(rows).collect(),
        tables: vec![0; rows],
        pages: (0..(len / PAGE_TOKENS) as u32).rev().collect(),
        first_position: 0,
        selection: None,
    };
    let scaled = |rng: &mut Rng, rows: usize, width: usize, rope_size: f32| {
        let mut values = random_values(rng, rows * width);
        values
            .chunks_mut(width)
            .flat_map(|head| &mut head[width - 32..])
            .for_each(|x| *x *= rope_size);
        values
    };
    let mut cache = backend.cache(len / PAGE_TOKENS, 128, cache_format).unwrap();
    let (mut latents, norm) = (
        Rows::new(scaled(rng, len, 128, 300.0), 128),
        Norm { weight: vec![1.0; 96], epsilon: 1e-6 },
    );
    backend.store_latent((&mut latents, &norm), None, &rope, &batch(0, len), &mut cache);
    let (mut all, mut out) = (Vec::new(), Rows::default());
    for (start, queries) in
        (len - 200..).step_by(rows).zip(scaled(rng, 600, 56, 1.0 / 300.0).chunks(rows * 168))
    {
        let mut queries = Rows::new(queries.into(), 168);
        let batch = batch(start, queries.rows());
        backend.mark_bulk_rows(&Vec::from_iter(
            batch.positions.iter().map(|p| matches!(p, 1000..1150 | 1160..1190)),
        ));
        backend.attend_latent(&mut queries, &heads, &rope, &batch, &cache, &mut out);
        all.extend(out.values());
    }
    all
}

#[test]
fn both_forms_of_latent_attention_are_the_same_however_they_are_shared_out() {
    for (format, exact_format) in
        [(Cpu::CACHE_FORMAT, Reference::CACHE_FORMAT), (Format::Q8_0, Format::Q8_0)]
    {
        let expected = attend_latent(Reference, exact_format, 200);
        for set in InstructionSet::available() {
            let run =
                |threads, rows| attend_latent(Cpu::new(threads, Some(set)).unwrap(), format, rows);
            let whole = run(1, 200);
            assert_close(&whole, &expected, 1e-2, (set, format));
            for (threads, rows) in [(2, 7), (3, 170)] {
                assert!(
                    run(threads, rows) == whole,
                    "{set:?}, {format:?}, {threads} threads, {rows} rows"
                );
            }
        }
    }
}

#[test]
fn the_indexer_picks_what_the_reference_does_from_a_long_history() {
    fn pick<B>(mut backend: B) -> Vec<u32>
    where
        B: Backend<Buffer = Rows, Index = Vec<u32>, Vector = Vec<f32>>,
    {
        // Small whole numbers are exact everywhere, and make many ties.
        let (mut rng, len) = (Rng::with_seed(1), 2000);
        let mut numbers = |rows, width| {
            Rows::new((0..rows * width).map(|_| rng.i8(-2..3).into()).collect(), width)
        };
        let rope = Rope {
            frequencies: vec![0.0; 8],
            pairing: Pairing::Halves,
            magnitude: 1.0,
            unrotated_tail: 0,
        };
        let batch = |step: usize| Batch {
            positions: (0..len as u32).step_by(step).collect(),
            tables: vec![0; len / step],
            pages: (0..(len / PAGE_TOKENS) as u32).rev().collect(),
            first_position: 0,
            selection: Some(Selection { cache_rows: Vec::new(), sinks: 7000..7003, most: 60 }),
        };
        let mut cache = backend.cache(len / PAGE_TOKENS, 32, B::CACHE_FORMAT).unwrap();
        backend.store_grouped(
            &mut numbers(len, 16),
            &numbers(len, 16),
            &rope,
            &batch(1),
            &mut cache,
        );
        let mut batch = batch(50);
        backend.select(&mut numbers(40, 19 * 32), &numbers(40, 19), &rope, &mut batch, &cache);
        batch.selection.unwrap().cache_rows
    }
    for set in InstructionSet::available() {
        assert!(pick(Cpu::new(3, Some(set)).unwrap()) == pick(Reference), "{set:?}");
    }
}

#[test]
fn large_products_of_mixed_formats_equal_their_rows_taken_alone() {
    let (rng, mut cpu) = (&mut Rng::with_seed(1), Cpu::new(3, None).unwrap());
    let matrices = [(Format::Iq4Nl, 1999), (Format::Bf16, 777), (Format::Iq4Nl, 5)]
        .map(|(format, rows)| cpu.load_matrix(&[random_matrix(rng, format, rows, 512)]).unwrap());
    let (x, mut outs) =
        (Rows::new(values_with_outliers(rng, 301 * 512), 512), <[Rows; 3]>::default());
    let is_bulk = Vec::from_iter((0..301).map(|row| matches!(row, 2..250 | 260..270)));
    cpu.mark_bulk_rows(&is_bulk);
    cpu.project(&x, matrices.each_ref(), outs.each_mut());
    for (matrix, out) in matrices.iter().zip(&outs) {
        for (row, &is_bulk) in is_bulk.iter().enumerate() {
            let mut alone = Rows::default();
            cpu.mark_bulk_rows(&[is_bulk]);
            cpu.project(&Rows::new(x.row(row).into(), 512), [matrix], [&mut alone]);
            assert!(alone.values() == out.row(row), "{matrix}, row {row}");
        }
    }
}

/// The residual and the next input after a boundary, a MoE block and another boundary.
fn cross_a_moe<B>(mut backend: B, streams: usize, rows: Range<usize>) -> Vec<f32>
where
    B: Backend<Buffer = Rows, Vector = Vec<f32>>,
{
    let (rng, hidden, gates) = (&mut Rng::with_seed(1), 612, (2 + streams) * streams);
    let mut stack = |format, count: usize, rows, columns| {
        random_matrix(rng, format, count * rows, columns).split(count)
    };
    let mut glu = |format, count, width| Glu {
        gate: stack(format, count, width, hidden),
        up: stack(format, count, width, hidden),
        down: stack(format, count, hidden, width),
    };
    let moe = Moe {
        experts: backend.load_experts(glu(Format::F16, 5, 40), ExpertsPlace::Device).unwrap(),
        shared: Some(
            glu(Format::Bf16, 1, 72).try_map(|stack| backend.load_matrix(&stack)).unwrap(),
        ),
        router: backend.load_gate(random_matrix(rng, Format::F32, 5, hidden)).unwrap(),
        bias: vec![0.0; 5],
        routing: Routing {
            chosen: 2,
            is_softmax: false,
            groups: None,
            normalize: true,
            scale: 1.0,
        },
    };
    let rule = HyperRule {
        streams,
        sinkhorn_rounds: 20,
        sinkhorn_epsilon: 1e-6,
        clamp: (-9.0, 9.0),
        floor: 0.0,
        is_transposed: false,
    };
    let hyper = (streams > 1).then(|| HyperConnection {
        projection: backend
            .load_gate(random_matrix(rng, Format::F32, gates, streams * hidden))
            .unwrap(),
        base: random_values(rng, gates),
        scale: vec![0.5; 3],
        rule,
    });
    let norm = Norm { weight: random_values(rng, hidden), epsilon: 1e-6 };
    let (entry, width) = (ResidualEntry { streams_norm: None, hyper, norm }, streams * hidden);
    let streams =
        Rows::new(random_values(rng, rows.end * width).split_off(rows.start * width), width);
    let [mixing, collapsed, mut x, mut update] = Default::default();
    let mut residual = Residual { streams, mixing, collapsed };
    backend.boundary(&mut residual, None, &entry, &mut x);
    backend.moe(&x, &moe, &mut update);
    backend.boundary(&mut residual, Some(&update), &entry, &mut x);
    (0..rows.len()).flat_map(|row| [residual.streams.row(row), x.row(row)].concat()).collect()
}

#[test]
fn boundaries_and_experts_are_the_same_however_their_columns_are_shared_out() {
    for streams in [1, 3, 4] {
        let expected = cross_a_moe(Reference, streams, 0..21);
        for set in InstructionSet::available() {
            let run =
                |threads, rows| cross_a_moe(Cpu::new(threads, Some(set)).unwrap(), streams, rows);
            let whole = run(1, 0..21);
            assert_close(&whole, &expected, 2e-4, (set, streams));
            assert!(run(3, 0..21) == whole, "{set:?}, {streams} streams");
            assert!(whole.ends_with(&run(20, 20..21)), "{set:?}, {streams} streams");
        }
    }
}

#[test]
fn a_sketch_finds_the_largest_output_even_beside_huge_columns() {
    for huge in [1.0, 30.0] {
        let (rng, mut cpu) = (&mut Rng::with_seed(1), Cpu::new(2, None).unwrap());
        // As in a trained model, the huge columns say little about which output is best.
        let mut weights = random_values(rng, 16_003 * 256);
        weights.iter_mut().step_by(64).for_each(|weight| *weight = 1.0 + *weight / huge);
        let bytes = quantize(Format::Q4_0, &weights).into();
        let host = HostMatrix { format: Format::Q4_0, rows: 16_003, columns: 256, bytes };
        let mut sketch = cpu.load_sketch(&host).unwrap().unwrap();
        let matrix = cpu.load_matrix(&[host]).unwrap();
        let mut x = Rows::new(random_values(rng, 100 * 256), 256);
        x.values_mut().iter_mut().step_by(64).for_each(|x| *x *= huge);

        let [mut exact, mut peaks] = <[Rows; 2]>::default();
        cpu.project(&x, [&matrix], [&mut exact]);
        cpu.project_for_argmax(&x, &matrix, &mut sketch, &mut peaks);
        let kept = peaks.values().iter().zip(exact.values()).filter(|(peak, _)| peak.is_finite());
        assert!(kept.clone().all(|(peak, exact)| peak == exact));
        assert!(kept.count() < exact.values().len() / 10);
        let is_found = |&row: &usize| best_token(peaks.row(row)) == best_token(exact.row(row));
        let found = (0..100).filter(is_found).count();
        assert!(found >= 98, "{found} with columns of {huge}");
    }
}
