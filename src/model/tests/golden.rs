//! Tolerances are those of the fixtures' READMEs.

use super::{PAGES, cpu, cpus};
use crate::{
    backend::{Backend, reference::Reference},
    fixtures::{Golden, XING, XING_GGUF, assert_close, fixture},
    model::{
        Placement,
        layers::hyper::load_entry,
        loader::Loader,
        open_checkpoint, read_config,
        spec::AttentionSpec,
        testing::{cache_size, load, load_sized},
        workspace::empty_residual,
    },
    quant::Format,
    weights::HostMatrix,
};

pub const F32: f32 = 1e-3;
pub const F16_CACHE: f32 = 2e-2;
const XING_FILES: [&[&str]; 3] = [
    &[XING],
    &[XING_GGUF],
    &["xing4_0-tiny-gguf/trunk-bf16.gguf", "xing4_0-tiny-gguf/mtp-bf16.gguf"],
];

pub fn check_xing<B: Backend>(placement: Placement<B>, files: &[&str], tolerance: f32) {
    let (golden, mut decoder) =
        (Golden::xing(), load_sized(placement, files, cache_size(PAGES)).unwrap());
    for (name, chunk) in [("a", 100), ("a", 23), ("b", 1)] {
        let logits = decoder.run_sequence(&golden.tokens(&format!("{name}.input_ids")), chunk);
        assert_close(
            &logits.trunk,
            &golden.floats(&format!("{name}.logits")),
            tolerance,
            (files, name),
        );
        assert_close(
            &logits.draft,
            &golden.floats(&format!("{name}.mtp_logits")),
            tolerance,
            (files, name, "draft"),
        );
    }
}

#[test]
fn the_reference_gives_the_publishers_logits() {
    XING_FILES.into_iter().for_each(|files| check_xing(Placement::on(Reference), files, F32));
}

#[test]
fn the_cpu_gives_the_publishers_logits() {
    XING_FILES
        .into_iter()
        .for_each(|files| cpus().for_each(|cpu| check_xing(Placement::on(cpu), files, F16_CACHE)));
}

pub fn check_tail<B: Backend>(
    backend: B,
    file: &str,
    golden: &Golden,
    prefix: &str,
    tolerance: f32,
) {
    let tokens = golden.tokens(&format!("{prefix}input_ids"));
    let logits = load(backend, &[file], PAGES).unwrap().run_sequence(&tokens, 70).trunk;
    let tail = golden.floats(&format!("{prefix}logits_tail"));
    assert_close(&logits[logits.len() - tail.len()..], &tail, tolerance, file);
}

#[test]
fn a_prompt_beyond_yarns_original_window_matches() {
    for file in [XING, XING_GGUF] {
        check_tail(Reference, file, &Golden::xing(), "long.", F32);
        check_tail(cpu(), file, &Golden::xing(), "long.", F16_CACHE);
    }
}

#[test]
fn llama_gives_the_logits_of_transformers() {
    let golden = Golden::open("llama-tiny/expected.safetensors");
    for file in ["llama-tiny", "llama-tiny/model-f16.gguf"] {
        check_tail(Reference, file, &golden, "", F32);
        cpus().for_each(|cpu| check_tail(cpu, file, &golden, "", F16_CACHE));
    }
}

#[test]
fn yarn_has_the_publishers_frequencies_and_scale() {
    for file in [XING, XING_GGUF] {
        let config = read_config(&open_checkpoint(&fixture(file), &[]).unwrap()).unwrap();
        let AttentionSpec::Mla(shape) = config.layers[0].attention else {
            panic!("not latent attention")
        };
        assert_close(
            &config.layers[0].rope.frequencies,
            &Golden::xing().floats("rope.inv_freq"),
            1e-7,
            file,
        );
        assert_close(&[shape.scale], &Golden::xing().floats("rope.softmax_scale"), 1e-7, file);
    }
}

pub fn check_hyper_connection<B: Backend>(mut backend: B, file: &str) {
    let (golden, checkpoint) = (Golden::xing(), open_checkpoint(&fixture(file), &[]).unwrap());
    let config = read_config(&checkpoint).unwrap();
    let loader = Loader::new(&backend, &checkpoint, &config).in_layer(0);
    let mut entry = load_entry(
        &loader,
        "attn_norm",
        config.layers[0].hyper_connections.map(|[attention, _]| attention),
    )
    .unwrap();
    let hyper = entry.hyper.as_mut().unwrap();
    hyper.base = backend.load_vector(golden.floats("mhc.hc_base"));
    hyper.scale = backend.load_vector(golden.floats("mhc.hc_scale"));

    let (mut residual, mut normed) = (empty_residual(&backend), backend.buffer(0, 1));
    let streams = HostMatrix {
        format: Format::F32,
        rows: 6,
        columns: 512,
        bytes: golden.bytes("mhc.streams").into(),
    };
    backend.upload_rows(&streams, 1, &mut residual.streams);
    backend.boundary(&mut residual, None, &entry, &mut normed);

    let [post, comb, collapsed] =
        ["mhc.post", "mhc.comb", "mhc.collapsed"].map(|key| golden.floats(key));
    let mixing: Vec<f32> = post
        .chunks(4)
        .zip(comb.chunks(16))
        .flat_map(|(post, comb)| [post, comb].concat())
        .collect();
    assert_close(backend.read(&residual.mixing, 0..6).unwrap(), &mixing, 1e-4, "post and comb");
    for (actual, expected) in
        backend.read(&residual.collapsed, 0..6).unwrap().chunks(128).zip(collapsed.chunks(128))
    {
        let largest = expected.iter().fold(0.0, |max: f32, x| max.max(x.abs()));
        assert_close(actual, expected, 1e-4 * largest, "collapsed");
    }
}

#[test]
fn hyper_connections_match_on_extreme_values() {
    for file in [XING, XING_GGUF] {
        check_hyper_connection(Reference, file);
        cpus().for_each(|cpu| check_hyper_connection(cpu, file));
    }
}
