//! How a pass is cut up never changes its logits: by stages, by stops, or by skipped rows.

use super::{PAGES, cpu};
use crate::{
    backend::Backend,
    fixtures::{DEEPSEEKS, Golden, OPENPANGU, XING},
    model::{
        HostBatch, PageId, Placement, RingId,
        testing::{cache_size, load, load_sized, sequence_rows},
    },
    token::TokenId,
};

const EVERY_FAMILY: [&str; 5] = [XING, OPENPANGU, "llama-tiny", DEEPSEEKS[0], DEEPSEEKS[2]];

/// They are within every fixture's vocabulary.
fn tokens(count: usize) -> Vec<TokenId> {
    Golden::xing().tokens("a.input_ids")[..count]
        .iter()
        .map(|token| TokenId(token.0 % 256))
        .collect()
}

pub fn check_a_stage_for_each_layer<B: Backend>(backend: fn() -> B, file: &str) {
    let (tokens, mut whole) = (tokens(24), load(backend(), &[file], PAGES).unwrap());
    let placement = (1..whole.config.layers.len())
        .fold(Placement::on(backend()), |placement, _| placement.with_stage(backend(), 1));
    let staged =
        load_sized(placement, &[file], cache_size(PAGES)).unwrap().run_sequence(&tokens, 20);
    let expected = whole.run_sequence(&tokens, 20);
    assert!(staged.trunk == expected.trunk && staged.draft == expected.draft, "{file}");
}

#[test]
fn a_model_in_stages_gives_the_logits_of_one_stage() {
    EVERY_FAMILY.into_iter().for_each(|file| check_a_stage_for_each_layer(cpu, file));
}

#[test]
fn a_stage_with_no_layer_is_refused() {
    for count in [0, 3] {
        let placement = Placement::on(cpu()).with_stage(cpu(), count);
        let error = load_sized(placement, &[XING], cache_size(PAGES)).err().unwrap();
        assert_eq!(error.to_string(), "each stage needs at least one layer");
    }
}

pub fn check_stops<B: Backend>(backend: fn() -> B, file: &str) {
    let (tokens, mut decoder) = (tokens(20), load(backend(), &[file], PAGES).unwrap());
    let expected = load(backend(), &[file], PAGES).unwrap().run_sequence(&tokens, 20).trunk;
    let mut hidden = decoder.hidden_states(0);
    let mut pass = decoder.begin(sequence_rows(&tokens, 0..20)).unwrap();
    for layer in 0..decoder.config.layers.len() {
        decoder.advance(&mut pass, layer).unwrap();
        let mut other_sequence = HostBatch::default();
        other_sequence.push(tokens[5..8].iter().copied(), 0, &[PageId(9)], RingId(0));
        decoder.finish(decoder.begin(other_sequence).unwrap(), None, &mut hidden).unwrap();
    }
    decoder.finish(pass, None, &mut hidden).unwrap();
    assert!(decoder.read_logits(&hidden, 20) == expected, "{file}");
}

#[test]
fn a_pass_can_stop_before_each_layer_while_other_passes_run() {
    EVERY_FAMILY.into_iter().for_each(|file| check_stops(cpu, file));
}

pub fn check_skipped_rows<B: Backend>(backend: fn() -> B) {
    let tokens = tokens(30);
    for file in [XING, "llama-tiny"] {
        let all = load(backend(), &[file], PAGES).unwrap().run_sequence(&tokens, 30).trunk;
        let all = Vec::from_iter(all.chunks(all.len() / 30));
        let mut decoder = load(backend(), &[file], PAGES).unwrap();
        let mut hidden = decoder.hidden_states(0);
        for (start, wanted) in [(0, &[][..]), (10, &[2, 9]), (20, &[9])] {
            let pass = decoder.begin(sequence_rows(&tokens, start..start + 10)).unwrap();
            decoder.finish(pass, Some(wanted), &mut hidden).unwrap();
            let expected = Vec::from_iter(wanted.iter().flat_map(|row| all[start + row]).copied());
            assert!(
                wanted.is_empty() || decoder.read_logits(&hidden, wanted.len()) == expected,
                "{file}, {start}"
            );
        }
    }
}

#[test]
fn the_last_layer_can_skip_the_rows_that_nobody_wants() {
    check_skipped_rows(cpu);
}
