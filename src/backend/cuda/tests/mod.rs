//! Each op against the reference back end, at awkward sizes and at Xing4.0's real ones. These run
//! on whatever driver is found: a real one, or the stand-in in `tests/cuda-sim`.

mod harness;

use std::sync::{Arc, OnceLock};

use fastrand::Rng;

use self::harness::Harness;
use super::*;
use crate::{
    backend::{
        Groups, HyperRule, Memory, PAGE_TOKENS, Pairing, Routing,
        cpu::{Cpu, InstructionSet},
        reference::Reference,
    },
    fixtures::assert_close,
    quant::testing::{random_matrix, random_values},
    token::{Shortlist, TailRequest, TokenId},
};

impl Cuda {
    pub fn for_test(tuning: &str) -> Self {
        let device = Device::open(0, tuning.parse().unwrap());
        let device = device.expect("without a GPU, run this through tests/cuda-sim/run");
        // This keeps the context from being made again for each test.
        static FIRST: OnceLock<Arc<Device>> = OnceLock::new();
        FIRST.get_or_init(|| Device::open(0, Tuning::default()).unwrap());
        Self::new(&device, Arc::new(Cpu::new(1, None).unwrap().into()))
    }

    pub fn device(&self) -> Arc<Device> {
        Arc::clone(&self.device)
    }
}

fn reference() -> Harness<Reference> {
    Harness::new(Reference)
}

fn cuda(tuning: &str) -> Harness<Cuda> {
    Harness::new(Cuda::for_test(tuning))
}

/// Tolerances, as shares of the largest result. `SPLIT` is for activations as two bf16 terms, `F16`
/// for attention, and `INT8` for an intermediate result that is multiplied by quantised weights.
const F32: f32 = 3e-6;
const SPLIT: f32 = 3e-5;
const F16: f32 = 2e-3;
const INT8: f32 = 2e-2;

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f32], share: f32, what: impl std::fmt::Debug) {
    assert_close(
        actual,
        expected,
        share * expected.iter().fold(0.0, |max: f32, x| max.max(x.abs())),
        what,
    );
}

/// Tunings that force the kernels for few rows, and those for many.
const MATVEC: &str = "matvec_rows=4096";
const GEMM: &str = "matvec_rows=0";

/// Runs an op on the GPU under each tuning. The results must equal each other to the bit, and the
/// reference's within the tolerance.
macro_rules! check {
    ($tunings:expr, $tolerance:expr, $op:ident $arguments:tt) => {{
        let results = $tunings.map(|tuning| cuda(tuning).$op $arguments);
        let what = (stringify!($op), $arguments);
        assert_near(&results[0], &reference().$op $arguments, $tolerance, &what);
        assert!(results.iter().all(|result| *result == results[0]), "{what:?} depends on the tuning");
    }};
}

#[test]
fn products_match_in_every_format_and_both_kernels_agree_to_the_bit() {
    let tunings = [
        MATVEC,
        GEMM,
        "matvec_rows=4096,matvec_warps=2,convert_rows=0,min_blocks=0",
        "matvec_rows=0,min_blocks=0",
    ];
    let short = Vec::from_iter(Format::all().filter(|format| format.block_len() <= 32));
    for (i, format) in Format::all().enumerate() {
        for (rows, outputs, groups) in
            [(1, 1, 1usize), (3, 45, 11), (8, 130, 8), (9, 17, 21), (70, 33, 5)]
        {
            let formats = [format, short[(i + rows) % short.len()]];
            check!(
                tunings,
                SPLIT,
                project(
                    formats,
                    rows,
                    [outputs, (32 * groups).next_multiple_of(format.block_len())]
                )
            );
        }
    }
}

#[test]
fn products_match_at_real_sizes() {
    for (format, shape) in [
        (Format::Bf16, [768, 3584]),
        (Format::Bf16, [6144, 768]),
        (Format::Bf16, [3584, 4096]),
        (Format::Q6K, [2048, 3584]),
        (Format::Q4K, [3584, 9216]),
    ] {
        check!([MATVEC, GEMM], SPLIT, project([format; 2], 2, shape));
    }
}

#[test]
fn norms_and_copies_match() {
    for (rows, width) in [(1, 32), (5, 160), (3, 3584)] {
        check!([""], F32, norms(rows, width));
    }
}

#[test]
fn biases_and_norms_of_heads_match() {
    check!([""], F32, biases_and_norms(3, [7, 1, 2], 96));
    check!([""], F32, biases_and_norms(1, [32, 8, 8], 128));
}

#[test]
fn boundaries_match() {
    for (rows, hidden, streams) in
        [(1, 32, 4), (3, 160, 1), (101, 160, 4), (2, 3584, 4), (2, 3584, 1)]
    {
        check!(["", "boundary_rows=1"], F32, boundaries(rows, hidden, streams));
    }
}

#[test]
fn latent_attention_matches() {
    check!(
        [MATVEC, GEMM],
        F16,
        latent_attention(Format::Bf16, Format::F16, [3, 96, 64, 32, 32], [40, 2], 40)
    );
    check!(
        ["attention_chunk=64,attention_chains=2"],
        F16,
        latent_attention(Format::F32, Format::F16, [17, 32, 32, 32, 64], [200, 65], 3)
    );
    check!(
        [MATVEC, GEMM],
        INT8,
        latent_attention(Format::Q5_0, Format::F16, [5, 64, 32, 32, 32], [33, 17], 9)
    );
    check!(
        [MATVEC, GEMM],
        F16,
        latent_attention(Format::Bf16, Format::F16, [32, 512, 128, 64, 128], [700, 129], 1)
    );
}

#[test]
fn grouped_attention_matches() {
    check!([""], F16, grouped_attention(Format::F16, [6, 2, 32], [35, 1], 35));
    check!(
        ["attention_chunk=64,attention_chains=3"],
        F16,
        grouped_attention(Format::F16, [40, 2, 96], [500, 64], 2)
    );
    check!([""], F16, grouped_attention(Format::F16, [4, 4, 256], [130, 128], 1));
    for width in [16, 48, 80, 112, 144, 208] {
        check!([""], F16, grouped_attention(Format::F16, [3, 3, width], [70, 9], 9));
    }
}

#[test]
fn grouped_attention_matches_with_a_window_and_partial_rope() {
    for (window, unrotated_tail, format, bulk) in [
        (1, 0, Format::F16, 0..0),
        (21, 16, Format::F16, 0..0),
        (150, 32, Format::Q8_0, 0..0),
        (70, 8, Format::F16, 0..400),
    ] {
        fn run<B: Backend>(harness: Harness<B>, format: Format) -> Vec<f32> {
            harness.grouped_attention(format, [6, 2, 32], [400, 30], 30)
        }
        let (window, gpu) = (Some(window), cuda("attention_chunk=64,attention_chains=3"));
        let actual = run(Harness { window, unrotated_tail, bulk, ..gpu }, format);
        let expected = run(Harness { window, unrotated_tail, ..reference() }, format);
        assert_near(&actual, &expected, F16, window);
    }
}

/// The reference rounds its KV cache to Q8_0 too, so the tolerance is that of f16. Cache rows of
/// 102 and 136 bytes are not aligned for the kernel's 16-byte copies.
#[test]
fn latent_attention_matches_over_a_q8_0_kv_cache() {
    let q8_0 = Format::Q8_0;
    check!(
        [MATVEC, GEMM],
        F16,
        latent_attention(Format::Bf16, q8_0, [3, 96, 64, 32, 32], [40, 2], 40)
    );
    check!(
        ["attention_chunk=64,attention_chains=2"],
        F16,
        latent_attention(Format::F32, q8_0, [17, 64, 32, 32, 64], [200, 65], 3)
    );
    check!(
        [MATVEC, GEMM],
        F16,
        latent_attention(Format::Bf16, q8_0, [32, 512, 128, 64, 128], [300, 129], 1)
    );
}

#[test]
fn grouped_attention_matches_over_a_q8_0_kv_cache() {
    let q8_0 = Format::Q8_0;
    check!([MATVEC, GEMM], F16, grouped_attention(q8_0, [9, 3, 32], [35, 1], 35));
    check!(
        ["attention_chunk=64,attention_chains=3"],
        F16,
        grouped_attention(q8_0, [40, 2, 96], [500, 64], 2)
    );
    check!([MATVEC, GEMM], F16, grouped_attention(q8_0, [4, 4, 256], [130, 128], 1));
}

/// With a stretch of 64, the softmax is carried from launch to launch. The runs of bulk rows start and
/// end within row tiles, and have other rows on both sides.
#[test]
fn bulk_rows_match_in_the_expanded_form_and_unsplit() {
    for cache in [Format::F16, Format::Q8_0] {
        for (shape, lengths, last) in [
            ([3, 96, 64, 32, 32], [200, 70], 190),
            ([2, 512, 128, 64, 128], [150, 20], 140),
            ([2, 64, 192, 64, 256], [150, 1], 20),
        ] {
            fn run<B: Backend>(
                h: Harness<B>,
                cache: Format,
                shape: [usize; 5],
                lengths: [usize; 2],
                last: usize,
            ) -> Vec<f32> {
                Harness { bulk: 16..144, ..h }.latent_attention(
                    Format::Bf16,
                    cache,
                    shape,
                    lengths,
                    last,
                )
            }
            let actual = run(cuda("attention_stretch=64"), cache, shape, lengths, last);
            assert_near(
                &actual,
                &run(reference(), cache, shape, lengths, last),
                F16,
                (cache, shape),
            );
        }
        for shape in [[6, 2, 64], [2, 2, 128]] {
            let on_gpu = Harness { bulk: 16..144, ..cuda("attention_chunk=64") };
            let expected = reference().grouped_attention(cache, shape, [150, 70], 140);
            assert_near(
                &on_gpu.grouped_attention(cache, shape, [150, 70], 140),
                &expected,
                F16,
                shape,
            );
        }
    }
}

#[test]
fn a_boundary_quantises_its_output_as_a_product_would() {
    for (rows, hidden) in [(1, 160), (9, 4128)] {
        let [direct, copied] =
            [false, true].map(|is_copied| cuda("").boundary_then_product(rows, hidden, is_copied));
        assert_eq!(direct, copied);
    }
}

#[test]
fn a_draft_is_chosen_and_embedded_in_every_format() {
    for format in Format::all() {
        check!([""], SPLIT, draft(format, 44, 160usize.next_multiple_of(format.block_len())));
    }
    check!([""], SPLIT, draft(Format::Iq4Nl, 20_000, 32));
}

/// Runs one row through a MoE block and then through MLA, alone and as each of `copies` rows. Every
/// copy is in another column of a tensor-core tile, and most go through other kernels than the lone row.
fn check_repeated_rows(
    copies: usize,
    [hidden, width, experts]: [usize; 3],
    [heads, latent, context]: [usize; 3],
) {
    let run = |is_bulk: bool, rows: usize| {
        let mut h = cuda("");
        let shared = h.host_glu(Format::Bf16, 1, hidden, width);
        let stacks = h.host_glu(Format::Iq4Nl, experts, hidden, width);
        let moe = Moe {
            router: h.gate(experts, hidden),
            bias: h.vector(experts, 0.0, 0.1),
            routing: Routing {
                chosen: 2,
                is_softmax: false,
                groups: None,
                normalize: true,
                scale: 2.0,
            },
            experts: h.backend.load_experts(stacks, ExpertsPlace::Device).unwrap(),
            shared: Some(shared.try_map(|stack| h.backend.load_matrix(&stack)).unwrap()),
        };
        let stacks = [[heads, latent, 128], [heads, 128, latent]]
            .map(|shape| h.host_stack(Format::Bf16, shape));
        let up_projection = h.backend.load_up_projection(&stacks[0], &stacks[1]).unwrap();
        let [absorb, expand] = stacks.map(|stack| h.backend.load_matrix(&stack).unwrap());
        let (norm, query_up) = (h.norm(hidden), h.stack(Format::Q6K, [1, heads * 192, hidden]));
        let (rope, latent_norm) = (h.rope(64, Pairing::Adjacent), h.norm(latent));
        let mut cache =
            h.backend.cache(2 * context.div_ceil(PAGE_TOKENS), latent + 64, Format::F16).unwrap();
        let (mut batch, _) = h.batch([context, 0], usize::MAX, 0);
        let mut latents = h.input(context, latent + 64);
        h.backend.store_latent((&mut latents, &latent_norm), None, &rope, &batch, &mut cache);

        (batch.positions, batch.tables) =
            (h.index(vec![context - 1; rows]), h.index(vec![0; rows]));
        h.backend.mark_bulk_rows(&vec![is_bulk; rows]);
        let row = random_values(&mut h.rng, hidden);
        let [mut x, mut update, mut queries, mut out] = [(); 4].map(|()| h.empty());
        h.backend.upload_rows(&HostMatrix::from_f32(&row.repeat(rows), hidden), 1, &mut x);
        h.backend.moe(&x, &moe, &mut update);
        h.backend.norm(&[(&update, &norm)], &mut x);
        h.backend.project(&x, [&query_up], [&mut queries]);
        let heads = LatentHeads { absorb, expand, up_projection, scale: 0.07 };
        h.backend.attend_latent(&mut queries, &heads, &rope, &batch, &cache, &mut out);
        h.read(&out, rows)
    };
    for is_bulk in [false, true] {
        let alone = run(is_bulk, 1);
        assert!(alone.iter().all(|x| x.is_finite()) && alone.iter().any(|&x| x != 0.0));
        assert!(run(is_bulk, copies) == alone.repeat(copies), "bulk: {is_bulk}");
    }
}

#[test]
fn repeated_rows_get_the_bits_of_a_lone_row() {
    check_repeated_rows(70, [256, 32, 3], [3, 64, 300]);
}

#[test]
#[ignore = "too slow for the stand-in"]
fn so_do_512_rows_at_real_sizes() {
    check_repeated_rows(512, [3584, 1024, 8], [32, 512, 5000]);
}

#[test]
fn feed_forward_blocks_match() {
    let tunings =
        [MATVEC, GEMM, "matvec_rows=0,min_blocks=0", "matvec_rows=4096,convert_rows=4096"];
    for (rows, shape) in [
        (1, [32, 32, 0, 0]),
        (11, [96, 288, 0, 0]),
        (1, [64, 32, 5, 5]),
        (90, [96, 32, 3, 2]),
        (19, [32, 32, 70, 1]),
    ] {
        check!(tunings, SPLIT, feed_forward(Format::Bf16, rows, shape));
        check!(tunings, INT8, feed_forward(Format::Iq4Nl, rows, shape));
    }
}

#[test]
fn feed_forward_blocks_match_at_real_sizes() {
    check!([MATVEC, GEMM], INT8, feed_forward(Format::Iq4Nl, 2, [3584, 1024, 5, 4]));
    check!([MATVEC, GEMM], SPLIT, feed_forward(Format::Bf16, 3, [3584, 32, 64, 4]));
}

#[test]
fn experts_on_the_host_match() {
    let on_host = Harness { experts_place: ExpertsPlace::Host, ..cuda("") };
    let shape = [96, 64, 7, 3];
    assert_near(
        &on_host.feed_forward(Format::Bf16, 9, shape),
        &reference().feed_forward(Format::Bf16, 9, shape),
        SPLIT,
        "host",
    );
}

#[test]
fn a_moe_block_without_a_shared_expert_matches_wherever_its_experts_are() {
    let (has_shared_expert, format, shape) = (false, Format::Bf16, [96, 64, 7, 3]);
    let expected = Harness { has_shared_expert, ..reference() }.feed_forward(format, 9, shape);
    for experts_place in [ExpertsPlace::Device, ExpertsPlace::Host, ExpertsPlace::Streamed] {
        let gpu = Harness { has_shared_expert, experts_place, bulk: 2..5, ..cuda("") };
        assert_near(&gpu.feed_forward(format, 9, shape), &expected, SPLIT, "no shared expert");
    }
}

#[test]
fn bulk_rows_get_the_gpus_bits_from_experts_in_host_memory_and_other_rows_the_cpus() {
    let cpus = [InstructionSet::available().next(), Some(InstructionSet::Portable)];
    for (format, instructions) in Format::all().flat_map(|format| cpus.map(|cpu| (format, cpu))) {
        // Rows of 96 need padding after them.
        let hidden = format.block_len().max(96);
        let run = |experts_place, bulk| {
            let cpu = Arc::new(Cpu::new(1, instructions).unwrap().into());
            let harness = Harness::new(Cuda::new(&Cuda::for_test("").device(), cpu));
            let shape = [hidden, format.block_len().max(32), 3, 2];
            Harness { experts_place, bulk, ..harness }.feed_forward(format, 5, shape)
        };
        let (mut expected, bulk) = (run(ExpertsPlace::Host, 0..0), hidden..3 * hidden);
        let on_device = run(ExpertsPlace::Device, 0..0);
        assert!(expected[bulk.clone()] != on_device[bulk.clone()], "{format}");
        expected[bulk.clone()].copy_from_slice(&on_device[bulk]);
        assert!(run(ExpertsPlace::Streamed, 1..3) == expected, "{format}");
    }
}

#[test]
fn a_shortlist_holds_exactly_the_logits_above_its_floor() {
    for vocabulary in [32, 800, 131_072] {
        let mut harness = cuda("");
        let (x, head, mut logits) = (
            harness.input(2, 32),
            harness.stack(Format::Q8_0, [1, vocabulary, 32]),
            harness.empty(),
        );
        harness.backend.project(&x, [&head], [&mut logits]);
        let (shortlists, values) =
            (harness.backend.shortlists(&logits, |_| None).unwrap(), harness.read(&logits, 2));
        for (row, logits) in values.chunks(vocabulary).enumerate() {
            let shortlist = shortlists[row].as_ref().unwrap();
            let above = (0..)
                .map(TokenId)
                .zip(logits.iter().copied())
                .filter(|entry| entry.1 > shortlist.floor);
            assert_eq!(shortlist.entries, Vec::from_iter(above));
            assert!(shortlist.entries.len() >= vocabulary.min(128));
        }
    }
}

#[test]
fn a_tail_sums_the_other_logits_after_their_penalty() {
    for vocabulary in [800, 131_072] {
        let (mut harness, factors, scale) = (cuda(""), [1.3, 0.7], 1.25);
        let (values, mut logits) =
            (random_values(&mut harness.rng, 2 * vocabulary), harness.empty());
        harness.backend.upload_rows(&HostMatrix::from_f32(&values, vocabulary), 1, &mut logits);
        let penalized = || Vec::from_iter((0..vocabulary as u32).step_by(3).map(TokenId));
        let request =
            |row| (row == 1).then(|| TailRequest { penalized: penalized(), factors, scale });
        let shortlists = harness.backend.shortlists(&logits, request).unwrap();
        assert!(shortlists[0].as_ref().unwrap().tail.is_none());
        let Shortlist { entries, floor, tail } = shortlists[1].as_ref().unwrap();
        let distances = values[vocabulary..].iter().enumerate().filter(|(_, x)| *x <= floor).map(
            |(token, &x)| {
                let factor = if token % 3 == 0 { factors[usize::from(x > 0.0)] } else { 1.0 };
                f64::from(x * factor) - f64::from(*floor)
            },
        );
        let (distances, tail) = (Vec::from_iter(distances), tail.unwrap());
        assert!(entries.len() >= 512 && tail.count == distances.len());
        let total = |term: &dyn Fn(f64) -> f64| distances.iter().map(|&d| term(d)).sum::<f64>();
        let expected = [total(&|d| (d * f64::from(scale)).exp()), total(&|d| d), total(&|d| d * d)];
        for (actual, expected) in [tail.weight, tail.sum, tail.squares].into_iter().zip(expected) {
            assert!((actual / expected - 1.0).abs() < 1e-6, "{actual} for {expected}");
        }
    }
}

#[test]
fn running_out_of_memory_is_an_error() {
    let error = Cuda::for_test("").cache(1 << 30, 576, Format::F16).err().unwrap();
    assert!(error.to_string().contains("out of memory"), "{error}");
}

#[test]
fn a_nan_reaches_every_output_of_its_row_and_no_other() {
    fn check<B: Backend>(backend: B) {
        let mut harness = Harness::new(backend);
        for (format, rows) in Format::all().flat_map(|format| [(format, 2), (format, 140)]) {
            let mut values = random_values(&mut harness.rng, rows * 256);
            values[37] = f32::NAN;
            let (matrix, mut x, mut out) =
                (harness.stack(format, [1, 16, 256]), harness.empty(), harness.empty());
            harness.backend.upload_rows(&HostMatrix::from_f32(&values, 256), 1, &mut x);
            harness.backend.project(&x, [&matrix], [&mut out]);
            let is_nan = harness.read(&out, rows).into_iter().map(f32::is_nan);
            assert!(is_nan.eq((0..rows * 16).map(|i| i < 16)), "{format}, {rows} rows");
        }
    }
    check(Cuda::for_test(""));
    check(Cpu::new(1, None).unwrap());
}

#[test]
fn a_nan_in_the_kv_cache_fails_the_rows_that_attend_to_it_and_changes_no_earlier_one() {
    for (cache, bulk) in [(Format::F16, 0..1), (Format::Q8_0, 0..1), (Format::F16, 0..40)] {
        let [clean, spoilt] = [None, Some(30)].map(|spoilt_row| {
            let harness = || Harness { spoilt_row, bulk: bulk.clone(), ..cuda("") };
            [
                harness().latent_attention(Format::Bf16, cache, [2, 64, 32, 32, 32], [40, 0], 40),
                harness().grouped_attention(cache, [2, 2, 32], [40, 0], 40),
            ]
        });
        for (clean, spoilt) in clean.iter().zip(&spoilt) {
            assert_eq!(clean[..30 * 64], spoilt[..30 * 64]);
            assert!(spoilt[30 * 64..40 * 64].chunks(64).all(|row| row.iter().any(|x| x.is_nan())));
        }
    }
}
