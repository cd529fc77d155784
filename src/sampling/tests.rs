//! Worked examples of each sampler, and properties of the whole chain. The tokens kept and their
//! probabilities match llama.cpp's to four decimals. The exception is `example_13`, on typical
//! sampling with a masked candidate.

use super::{candidates::Candidate, *};
use crate::{fixtures::assert_close, token::Tail};

const MASKED: f32 = f32::NEG_INFINITY;
const A: &[f32] = &[3.0, 2.0, 1.0, 0.0, -1.0];

fn b() -> Vec<f32> {
    [0.4f32, 0.3, 0.2, 0.1].map(f32::ln).into()
}

/// A sampler that runs only the stages with these letters.
fn chain(letters: &str, history: &[u32], set: impl FnOnce(&mut SamplerSettings)) -> Sampler {
    let mut settings = SamplerSettings {
        stages: letters.chars().filter_map(Stage::from_letter).collect(),
        ..SamplerSettings::default()
    };
    set(&mut settings);
    Sampler::new(Arc::new(settings), 0, &Vec::from_iter(history.iter().copied().map(TokenId)))
}

fn narrowed(sampler: &Sampler, logits: &[f32]) -> Candidates {
    let mut candidates = Candidates::default();
    sampler.narrow(logits, &mut candidates);
    candidates
}

fn logits_of(candidates: &Candidates) -> Vec<f32> {
    candidates.logits().to_vec()
}

/// Asserts which tokens are left unmasked, and their `probabilities` unless that list is empty.
#[track_caller]
fn assert_left(candidates: &Candidates, ids: &[u32], probabilities: &[f32]) {
    let left: Vec<Candidate> = candidates.iter().filter(|c| c.logit > MASKED).collect();
    assert_eq!(Vec::from_iter(left.iter().map(|c| c.token.0)), ids);
    let actual = Vec::from_iter(
        left.iter().map(|c| candidates.softmax().p(c.logit) as f32).take(probabilities.len()),
    );
    assert_close(&actual, probabilities, 1e-4, ids);
}

#[track_caller]
fn check(
    logits: &[f32],
    letters: &str,
    set: impl FnOnce(&mut SamplerSettings),
    ids: &[u32],
    probabilities: &[f32],
) {
    assert_left(&narrowed(&chain(letters, &[], set), logits), ids, probabilities);
}

#[test]
fn example_01_sigma_is_off_at_zero_and_below() {
    for n in [0.0, -1.0] {
        check(
            A,
            "s",
            |s| s.top_n_sigma = n,
            &[0, 1, 2, 3, 4],
            &[0.6364, 0.2341, 0.0861, 0.0317, 0.0117],
        );
    }
}

#[test]
fn example_02_sigma_cuts_below_the_maximum() {
    check(A, "s", |s| s.top_n_sigma = 1.0, &[0, 1], &[0.7311, 0.2689]);
}

#[test]
fn example_03_sigma_is_the_population_deviation() {
    check(A, "s", |s| s.top_n_sigma = 1.3, &[0, 1], &[]);
}

#[test]
fn example_04_masked_logits_do_not_count_in_sigma() {
    check(&[A, &[MASKED, MASKED]].concat(), "s", |s| s.top_n_sigma = 1.3, &[0, 1], &[]);
}

#[test]
fn example_05_a_large_finite_bias_does() {
    check(&[A, &[-100.0]].concat(), "s", |s| s.top_n_sigma = 1.0, &[0, 1, 2, 3, 4], &[]);
}

#[test]
fn example_06_a_logit_on_the_line_stays() {
    check(&[1.0, -1.0], "s", |s| s.top_n_sigma = 2.0, &[0, 1], &[]);
    check(&[2.0; 3], "s", |s| s.top_n_sigma = 1.0, &[0, 1, 2], &[]);
}

#[test]
fn example_07_truncation_before_sigma_changes_it() {
    check(A, "ks", |s| (s.top_k, s.top_n_sigma) = (3, 1.0), &[0], &[]);
    check(A, "sk", |s| (s.top_k, s.top_n_sigma) = (3, 1.0), &[0, 1], &[]);
}

#[test]
fn example_08_temperature_before_sigma_does_not() {
    check(A, "ts", |s| (s.temperature, s.top_n_sigma) = (5.0, 1.0), &[0, 1], &[0.5498, 0.4502]);
}

#[test]
fn example_09_top_p_keeps_at_least_its_mass() {
    check(A, "p", |s| s.top_p = 0.85, &[0, 1], &[]);
    check(A, "p", |s| s.top_p = 0.9, &[0, 1, 2], &[0.6652, 0.2447, 0.0900]);
    check(A, "p", |s| s.top_p = 0.0, &[0], &[]);
}

#[test]
fn example_10_top_p_honours_min_keep() {
    check(A, "p", |s| (s.top_p, s.min_keep) = (0.5, 3), &[0, 1, 2], &[]);
}

#[test]
fn example_11_min_p() {
    check(A, "m", |s| s.min_p = 0.1, &[0, 1, 2], &[]);
    check(A, "m", |s| (s.min_p, s.min_keep) = (0.5, 2), &[0, 1], &[]);
}

#[test]
fn example_12_typical_can_drop_the_likeliest() {
    check(&b(), "y", |s| s.typical_p = 0.25, &[1], &[]);
    check(&b(), "y", |s| s.typical_p = 0.45, &[1, 2], &[0.6, 0.4]);
}

#[test]
fn example_13_typical_leaves_masked_candidates_out_of_the_entropy() {
    check(&[b(), vec![MASKED]].concat(), "y", |s| s.typical_p = 0.45, &[1, 2], &[]);
}

#[test]
fn example_14_xtc_spares_the_least_likely_of_the_likely() {
    let xtc = |threshold, min_keep| {
        move |s: &mut SamplerSettings| {
            (s.xtc_probability, s.xtc_threshold, s.min_keep) = (1.0, threshold, min_keep)
        }
    };
    check(&b(), "x", xtc(0.15, 0), &[2, 3], &[0.6667, 0.3333]);
    check(&b(), "x", xtc(0.35, 0), &[0, 1, 2, 3], &[]);
    check(&b(), "x", xtc(0.15, 3), &[0, 1, 2, 3], &[]);
}

#[test]
fn example_15_temperature() {
    check(
        A,
        "t",
        |s| s.temperature = 0.5,
        &[0, 1, 2, 3, 4],
        &[0.8647, 0.1170, 0.0158, 0.0021, 0.0003],
    );
    check(&[1.0, 3.0, 3.0], "t", |s| s.temperature = 0.0, &[1], &[]);
}

#[test]
fn example_16_the_default_chain() {
    check(A, "", |s| *s = SamplerSettings::default(), &[0, 1, 2], &[0.7307, 0.2093, 0.0600]);
}

#[test]
fn example_17_top_p_then_temperature() {
    check(A, "pt", |s| (s.top_p, s.temperature) = (0.85, 2.0), &[0, 1], &[0.6225, 0.3775]);
}

#[test]
fn example_18_temperature_then_top_p() {
    check(
        A,
        "tp",
        |s| (s.top_p, s.temperature) = (0.85, 2.0),
        &[0, 1, 2, 3],
        &[0.4551, 0.2760, 0.1674, 0.1015],
    );
}

fn dynamic(s: &mut SamplerSettings) {
    (s.temperature, s.dynatemp_range, s.top_n_sigma, s.top_k) = (1.0, 0.5, 1.5, 3);
}

#[test]
fn example_19_dynamic_temperature() {
    check(A, "t", dynamic, &[0, 1, 2, 3, 4], &[0.5970, 0.2447, 0.1003, 0.0411, 0.0169]);
}

#[test]
fn example_20_dynamic_temperature_counts_masked_candidates() {
    check(A, "st", dynamic, &[0, 1, 2], &[0.6604, 0.2471, 0.0925]);
    assert_close(
        &logits_of(&narrowed(&chain("kt", &[], dynamic), A))[2..],
        &[1.0 / 1.2577],
        1e-4,
        "1 / T",
    );
}

#[test]
fn example_21_penalties() {
    for (last_n, first) in [(64, 1.5), (2, 1.7)] {
        let set = |s: &mut SamplerSettings| {
            (s.repeat_penalty, s.frequency_penalty, s.presence_penalty, s.repeat_last_n) =
                (1.5, 0.2, 0.1, last_n)
        };
        assert_close(
            &logits_of(&narrowed(&chain("e", &[0, 0, 4], set), A)),
            &[first, 2.0, 1.0, 0.0, -1.8],
            1e-6,
            last_n,
        );
    }
}

#[track_caller]
fn check_dry(history: &[u32], breaker: &[u32], losses: [f32; 5]) {
    let sampler = chain("d", history, |s| {
        s.dry_multiplier = 0.8;
        if let Some((&head, tail)) = breaker.split_first() {
            s.dry_breakers.add(TokenId(head), tail.iter().copied().map(TokenId).collect());
        }
    });
    assert_close(
        &logits_of(&narrowed(&sampler, &[0.0; 5])),
        &losses.map(|loss| -loss),
        1e-5,
        breaker,
    );
}

#[test]
fn example_22_dry_stops_at_breakers() {
    let cases: [(&[u32], f32); 6] =
        [(&[], 1.4), (&[0], 0.8), (&[1], 0.0), (&[3], 0.0), (&[3, 0], 0.8), (&[3, 1], 1.4)];
    for (breaker, loss) in cases {
        check_dry(&[0, 1, 2, 3, 0, 1, 2], breaker, [0.0, 0.0, 0.0, loss, 0.0]);
    }
}

#[test]
fn example_23_dry_allows_overlap() {
    check_dry(&[4; 5], &[], [0.0, 0.0, 0.0, 0.0, 2.45]);
}

/// Draws at `chance`, and returns the token, what it was drawn from, and the state after.
fn draw(mut sampler: Sampler, logits: &[f32], chance: f64) -> (u32, Candidates, Selector) {
    let mut candidates = narrowed(&sampler, logits);
    let token = sampler.selector.draw(&sampler.settings, &mut candidates, chance);
    (token.0, candidates, sampler.selector)
}

fn check_mirostat(version: u8, logits: &[f32], probabilities: &[f32], mu_after: [f32; 2]) {
    for (id, chance) in [(0, 0.0), (1, 0.99)] {
        let sampler =
            chain("", &[], |s| (s.mirostat, s.mirostat_tau, s.temperature) = (version, 1.0, 1.0));
        let (token, candidates, Selector::Mirostat { mu }) = draw(sampler, logits, chance) else {
            panic!("not mirostat")
        };
        assert_eq!(token, id);
        assert_left(&candidates, &[0, 1], probabilities);
        assert_close(&[mu as f32], &[mu_after[id as usize]], 1e-4, "mu");
    }
}

#[test]
fn example_24_mirostat_2() {
    check_mirostat(2, &b(), &[0.5714, 0.4286], [2.0193, 1.9778]);
}

#[test]
fn example_25_mirostat_1() {
    check_mirostat(1, A, &[], [2.0548, 1.9105]);
}

#[test]
fn example_26_adaptive_p() {
    let sampler = chain("a", &[], |s| s.adaptive_target = 0.2);
    let (1, candidates, Selector::AdaptiveP { sum, weight }) = draw(sampler, &b(), 0.1) else {
        panic!("not token 1")
    };
    assert_close(&logits_of(&candidates), &[2.3333, 4.1667, 5.0, 4.1667], 1e-4, "logits");
    assert_left(&candidates, &[0, 1, 2, 3], &[0.0358, 0.2242, 0.5158, 0.2242]);
    assert_close(&[(0.4 - sum / weight) as f32], &[0.19], 1e-6, "the next aim");
}

#[test]
fn draws_follow_the_distribution() {
    let (mut sampler, mut counts) = (chain("", &[], |_| {}), [0.0; 4]);
    for _ in 0..20_000 {
        counts[sampler.sample(&b(), &mut Candidates::default()).token.index()] += 1.0 / 20_000.0;
    }
    assert_close(&counts, &[0.4, 0.3, 0.2, 0.1], 0.01, "frequencies");
}

#[test]
fn logprobs_are_of_the_raw_logits_unless_asked_otherwise() {
    for (after_chain, chosen, best) in [(false, 0.2341, (0, 0.6364)), (true, 1.0, (1, 1.0))] {
        let mut sampler = chain("t", &[], |s| {
            (s.temperature, s.logit_bias) = (0.0, vec![(TokenId(0), MASKED)]);
            s.report = Some(Report { alternatives: 1, after_chain });
        });
        let Sampled { token, logprobs } = sampler.sample(A, &mut Candidates::default());
        let logprobs = logprobs.unwrap();
        assert_eq!((token.0, logprobs.top[0].0.0), (1, best.0));
        assert_close(
            &[logprobs.chosen.exp(), logprobs.top[0].1.exp()],
            &[chosen, best.1],
            1e-4,
            after_chain,
        );
    }
}

#[test]
fn partial_ranking_equals_a_full_stable_sort() {
    let (mut rng, mut candidates) = (fastrand::Rng::with_seed(2), Candidates::default());
    for _ in 0..200 {
        let logits: Vec<f32> =
            (0..rng.usize(1..3000)).map(|_| f32::from(rng.u8(..)) / 100.0).collect();
        let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
        ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        ids.truncate(rng.usize(1..=logits.len()));
        candidates.reset(&logits);
        assert!(candidates.best(ids.len()).iter().map(|c| c.token.0).eq(ids));
    }
}

#[test]
fn penalties_that_follow_the_output_equal_a_recount() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Some of the prompt's ids lie beyond the row.
        let prompt = Vec::from_iter((0..rng.usize(..20)).map(|_| rng.u32(..14)));
        let window = rng.choice([0, 1, 2, 7, 25, usize::MAX]).unwrap();
        let (output_only, top_k) = (rng.bool(), rng.choice([0, 8]).unwrap());
        let repeat = rng.choice([1.0, 2.0]).unwrap();
        let mut sampler = chain("ke", &prompt, |s| {
            (s.repeat_penalty, s.frequency_penalty, s.presence_penalty) = (repeat, 0.25, 0.5);
            (s.repeat_last_n, s.counts_output_only, s.top_k) = (window, output_only, top_k);
        });
        for emitted in 0..30 {
            let logits = [(); 12].map(|()| f32::from(rng.i8(-8..8)));
            for Candidate { token, logit } in narrowed(&sampler, &logits).iter() {
                let count =
                    |n| sampler.history.iter().rev().take(n).filter(|&&t| t == token).count();
                let mut expected = logits[token.index()];
                if count(window) > 0 {
                    expected = if expected > 0.0 { expected / repeat } else { expected * repeat };
                }
                let count = count(if output_only { emitted } else { window });
                if count > 0 {
                    expected -= count as f32 * 0.25 + 0.5;
                }
                assert_eq!(logit, expected, "seed {seed}");
            }
            sampler.sample(&logits, &mut Candidates::default());
        }
    }
}

#[test]
fn sigma_and_top_p_cut_a_long_row_as_they_are_defined_to() {
    let mut rng = fastrand::Rng::with_seed(3);
    // Under Zipf's law, these exponents give nuclei from a few tokens to most of the row.
    for exponent in [3.0, 1.5, 1.25, 1.1, 0.5] {
        let mut logits = Vec::from_iter((1..=40_000).map(|r| 12.0 - exponent * (r as f32).ln()));
        let sorted = Vec::from_iter(logits.iter().copied().map(f64::from));
        rng.shuffle(&mut logits);
        let down_to = |line: f64| {
            Vec::from_iter((0..).zip(&logits).filter(|x| f64::from(*x.1) >= line).map(|x| x.0))
        };

        let mean = sorted.iter().sum::<f64>() / 40_000.0;
        let variance = sorted.iter().map(|logit| (logit - mean).powi(2)).sum::<f64>() / 40_000.0;
        let line = sorted[0] - 6.0 * variance.sqrt();
        check(&logits, "s", |s| s.top_n_sigma = 6.0, &down_to(line), &[]);

        let mut missing = 0.9375 * sorted.iter().map(|logit| logit.exp()).sum::<f64>();
        let last = sorted.iter().find(|logit| {
            missing -= logit.exp();
            missing <= 0.0
        });
        check(&logits, "p", |s| s.top_p = 0.9375, &down_to(*last.unwrap()), &[]);
    }
}

#[test]
fn no_settings_and_no_logits_can_break_the_chain() {
    let mut rng = fastrand::Rng::with_seed(4);
    let odd = [0.0, 1.0, -1.0, 0.3, 0.9, 1e-40, 3e38, -3e38, f32::INFINITY, MASKED, f32::NAN];
    for _ in 0..5000 {
        let letters: String = (0..6)
            .map(|_| rng.choice("edskypmxta".as_bytes()).map(|&c| char::from(c)).unwrap())
            .collect();
        let (count, mirostat) = (rng.usize(..7), rng.u8(..6).saturating_sub(3));
        let mut any = || rng.choice(odd).unwrap();
        let logits = [(); 5].map(|()| any());
        let mut sampler = chain(&letters, &[0, 1, 0, 1, 0], |s| {
            (s.top_k, s.min_keep, s.dry_allowed_length, s.mirostat) =
                (count, 6 - count, count / 2, mirostat);
            s.report = Some(Report { alternatives: count, after_chain: count % 2 == 0 });
            s.logit_bias = vec![(TokenId(1), any())];
            [
                s.temperature,
                s.dynatemp_range,
                s.dynatemp_exponent,
                s.top_n_sigma,
                s.typical_p,
                s.top_p,
            ] = [(); 6].map(|()| any());
            [s.min_p, s.xtc_probability, s.xtc_threshold, s.repeat_penalty, s.frequency_penalty] =
                [(); 5].map(|()| any());
            [s.dry_multiplier, s.dry_base, s.mirostat_tau, s.mirostat_eta, s.adaptive_target] =
                [(); 5].map(|()| any());
        });
        for _ in 0..3 {
            assert!(sampler.sample(&logits, &mut Candidates::default()).token.index() < 5);
        }
    }
}

#[test]
fn a_shortlist_gives_the_token_of_the_whole_row_or_none() {
    let (mut rng, mut candidates, mut answered) =
        (fastrand::Rng::with_seed(6), Candidates::default(), 0);
    for _ in 0..4000 {
        let logits: Vec<f32> = (0..60).map(|_| f32::from(rng.i8(-40..40)) / 8.0).collect();
        let floor = f32::from(rng.i8(-8..32)) / 8.0;
        let above = (0..).map(TokenId).zip(logits.iter().copied()).filter(|entry| entry.1 > floor);
        let Some(shortlist) = Shortlist::new(above.collect(), floor) else { continue };
        let letters = rng.choice(["edskypmxt", "mt", "etk", "kem", "ekxa", "dt", "etm"]).unwrap();
        let (history, seed) = (Vec::from_iter((0..30).map(|_| rng.u32(..20))), rng.u64(..));
        let [mut short, mut whole] = [(); 2].map(|()| {
            chain(letters, &history, |s| {
                let mut rng = fastrand::Rng::with_seed(seed);
                (s.top_k, s.min_keep, s.dry_allowed_length) = (rng.usize(..20), rng.usize(..4), 1);
                let mut one_of = |values: [f32; 3]| rng.choice(values).unwrap();
                (s.temperature, s.min_p, s.top_p) =
                    (one_of([0.0, 0.8, 3.0]), one_of([0.0, 0.05, 0.3]), one_of([1.0, 1.0, 0.9]));
                (s.repeat_penalty, s.presence_penalty, s.dry_multiplier) =
                    (one_of([1.0, 3.0, 0.5]), one_of([0.0, 4.0, -1.0]), one_of([0.0, 2.0, -0.5]));
                s.frequency_penalty = one_of([0.0, 0.5, -0.5]);
                (s.logit_bias, s.adaptive_target) =
                    (vec![(TokenId(3), one_of([0.0, MASKED, 3.0]))], 0.3);
            })
        });
        for _ in 0..3 {
            let sampled = short.sample_shortlist(&shortlist, &mut candidates);
            answered += usize::from(sampled.is_some());
            let sampled = sampled.unwrap_or_else(|| short.sample(&logits, &mut candidates));
            assert_eq!(sampled, whole.sample(&logits, &mut candidates), "{letters}, seed {seed}");
        }
    }
    assert!((2000..10_000).contains(&answered), "{answered}");
}

/// A shortlist of the best 300 logits with its tail, as a GPU would give it.
fn shortlist_with_tail(logits: &[f32], request: &TailRequest) -> Shortlist {
    let mut sorted = logits.to_vec();
    let floor = *sorted.select_nth_unstable_by(300, |a, b| b.total_cmp(a)).1;
    let (mut entries, mut tail) = (Vec::new(), Tail::default());
    for (token, &logit) in (0..).map(TokenId).zip(logits) {
        if logit > floor {
            entries.push((token, logit));
            continue;
        }
        let is_penalized = request.penalized.contains(&token);
        let factor = if is_penalized { request.factors[usize::from(logit > 0.0)] } else { 1.0 };
        let d = logit * factor - floor;
        tail.count += 1;
        tail.weight += f64::from((d * request.scale).exp());
        (tail.sum, tail.squares) = (tail.sum + f64::from(d), tail.squares + f64::from(d * d));
    }
    Shortlist { entries, floor, tail: Some(tail) }
}

#[test]
fn a_shortlist_with_its_tail_leaves_the_candidates_of_the_whole_row_or_none() {
    let (mut plain, mut plain_answered, mut answered) = (0, 0, 0);
    let (mut cut, mut full) = (Candidates::default(), Candidates::default());
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Zipf's law with noise, from nearly flat to peaked, on both sides of zero.
        let (slope, top) = (0.9 + 1.6 * rng.f32(), rng.choice([3.0, 20.0]).unwrap());
        let logits =
            Vec::from_iter((1..=2000).map(|rank| top - slope * (rank as f32).ln() + rng.f32()));
        let history = Vec::from_iter((0..150).map(|_| rng.u32(..900)));
        let (letters, is_plain) = (rng.choice(["edstkypmx", "edskypmxt"]).unwrap(), rng.bool());
        let [mut short, mut whole] = [(); 2].map(|()| {
            chain(letters, &history, |s| {
                let mut rng = fastrand::Rng::with_seed(seed + 1);
                (s.top_k, s.min_p, s.min_keep) = (0, 0.0, rng.usize(..2));
                s.repeat_last_n = rng.choice([2, 64, 151, usize::MAX]).unwrap();
                let mut one_of = |values: [f32; 3]| rng.choice(values).unwrap();
                (s.temperature, s.top_p) = (one_of([1.0, 0.8, 0.3]), one_of([0.95, 0.8, 0.5]));
                (s.repeat_penalty, s.top_n_sigma) =
                    (one_of([1.0, 1.05, 1.5]), one_of([0.0, 0.0, 2.0]));
                if !is_plain {
                    (s.repeat_penalty, s.presence_penalty) =
                        (one_of([0.9, 1.0, 1.2]), one_of([0.0, 2.0, -0.5]));
                    s.logit_bias = vec![(TokenId(350), one_of([MASKED, 1.0, 9.0]))];
                }
            })
        });
        // As with drafts, every request is made before the first token is emitted.
        let mut expected = Vec::new();
        for _ in 0..4 {
            expected.push((
                whole.sample(&logits, &mut full).token,
                Vec::from_iter(full.iter().map(|c| c.token)),
            ));
        }
        let drafts = Vec::from_iter(expected.iter().map(|(token, _)| *token));
        let requests =
            Vec::from_iter((0..4).map(|depth| short.tail_request(&drafts[..depth]).unwrap()));
        for (request, (token, left)) in requests.iter().zip(expected) {
            let sampled = short.sample_shortlist(&shortlist_with_tail(&logits, request), &mut cut);
            answered += usize::from(sampled.is_some());
            if is_plain && slope > 1.8 {
                (plain, plain_answered) =
                    (plain + 1, plain_answered + usize::from(sampled.is_some()));
            }
            let sampled = sampled.unwrap_or_else(|| short.sample(&logits, &mut cut));
            assert!(sampled.token == token && cut.iter().map(|c| c.token).eq(left), "seed {seed}");
        }
    }
    assert!(100 * plain_answered >= 97 * plain, "{plain_answered} of {plain} peaked rows");
    assert!((800..1500).contains(&answered), "{answered}");
}
