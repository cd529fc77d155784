//! LoRA adapters, against the logits of PEFT.

use std::{fs, path::Path};

use anyhow::Result;
use safetensors::{SafeTensors, serialize_to_file};
use serde_json::{Value, json};

use super::{
    PAGES, cpus,
    golden::{F16_CACHE, F32},
};
use crate::{
    backend::{Backend, reference::Reference},
    fixtures::{Golden, assert_close, both_forms, fixture},
    model::{
        Placement, Weights, add_adapter, check_tensors, open_checkpoint, read_config,
        testing::cache_size,
    },
    weights::Checkpoint,
};

/// An adapter's path is within the fixtures' `lora` folder, or absolute.
fn adapted(model: &str, adapters: &[(&str, f32)]) -> Result<Checkpoint> {
    let mut checkpoint = open_checkpoint(&fixture(model), &[])?;
    for &(path, scale) in adapters {
        add_adapter(&mut checkpoint, &fixture("lora").join(path), scale)?;
    }
    check_tensors(&read_config(&checkpoint)?, &checkpoint).map(|()| checkpoint)
}

fn logits<B: Backend>(backend: B, model: &str, adapters: &[(&str, f32)], chunk: usize) -> Vec<f32> {
    let checkpoint = adapted(model, adapters).unwrap();
    let config = read_config(&checkpoint).unwrap();
    let weights = Weights::load(Placement::on(backend), &config, &checkpoint, || ()).unwrap();
    let golden = format!("{}/expected.safetensors", model.split('/').next().unwrap());
    let tokens = Golden::open(&golden).tokens("input_ids");
    let all = weights.with_kv_cache(cache_size(PAGES)).unwrap().run_sequence(&tokens, chunk).trunk;
    all[all.len() - 8 * config.vocabulary..].into()
}

/// Each adapter meets a model in its own format, and one in the other.
pub fn check<B: Backend>(backend: impl Fn() -> B, tolerance: f32) {
    let golden = Golden::open("lora/expected.safetensors");
    for (name, adapters, key) in [
        ("llama-tiny", &[("all", 1.0)][..], "all"),
        ("llama-tiny", &[("all.gguf", 0.5), ("rslora/adapter_config.json", -2.0)], "all+rslora"),
        ("deepseek3-tiny", &[("mla", 1.0)], "mla"),
    ] {
        for model in both_forms(name) {
            let whole = logits(backend(), &model, adapters, 128);
            assert_close(&whole, &golden.floats(key), tolerance, (&model, key));
            assert!(whole == logits(backend(), &model, adapters, 7), "{key} depends on the chunks");
        }
    }
}

#[test]
fn adapters_give_the_logits_of_peft() {
    // The factors, and MLA's changed up-projections, are rounded to F16.
    check(|| Reference, 10.0 * F32);
    (0..cpus().count()).for_each(|set| check(|| cpus().nth(set).unwrap(), F16_CACHE));
}

#[test]
fn an_adapter_at_scale_zero_changes_nothing() {
    let [with, without] =
        [&[("all", 0.0)][..], &[]].map(|all| logits(Reference, "llama-tiny", all, 128));
    assert_close(&with, &without, 1e-5, "scale 0");
}

#[test]
fn an_adapter_that_was_trained_on_a_multimodal_model_fits_its_text_model() {
    let (source, folder) = (fixture("lora/all"), tempfile::tempdir().unwrap());
    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"];
    fs::copy(source.join(config), folder.path().join(config)).unwrap();
    let file = fs::read(source.join(weights)).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap().tensors().into_iter();
    let wrapped = tensors.map(|(name, t)| (name.replace(".layers.", ".language_model.layers."), t));
    serialize_to_file(wrapped, None, &folder.path().join(weights)).unwrap();
    let [plain, wrapped] = ["all", folder.path().to_str().unwrap()]
        .map(|adapter| logits(Reference, "llama-tiny", &[(adapter, 1.0)], 128));
    assert!(plain == wrapped);
}

#[test]
fn each_adapter_and_scale_has_a_digest_of_its_own() {
    let cases = [&[][..], &[("all", 1.0)], &[("all", 0.5)], &[("rslora", 1.0)], &[("all", 1.0); 2]];
    let digests = cases.map(|adapters| adapted("llama-tiny", adapters).unwrap().digest(|_| ()));
    assert_eq!(std::collections::HashSet::from(digests).len(), cases.len());
}

fn refusal(model: &str, adapter: &Path) -> String {
    format!("{:#}", adapted(model, &[(adapter.to_str().unwrap(), 1.0)]).err().expect("it loads"))
}

#[test]
fn an_adapter_for_another_model_is_refused_by_name() {
    for (model, adapter, reason) in [
        ("qwen2-tiny", "all.gguf", "for a llama model, and not for a qwen2 one"),
        ("qwen2-tiny", "all", "q_proj.weight (B of LoRA adapter 1) has shape [192, 3]"),
        ("llama-tiny", "mla", "o_proj.weight (A of LoRA adapter 1) has shape"),
        ("llama-tiny", "../llama-tiny", "no adapter_config.json"),
        ("llama-tiny", "../llama-tiny/model-f16.gguf", "not a LoRA adapter"),
        ("llama-tiny", "nowhere", "no such file"),
    ] {
        let refusal = refusal(model, Path::new(adapter));
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn another_kind_of_adapter_is_refused_by_name() {
    let (source, folder) = (fixture("lora/all"), tempfile::tempdir().unwrap());
    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"];
    fs::copy(source.join(weights), folder.path().join(weights)).unwrap();
    for (key, value) in [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("alpha_pattern", json!({"q_proj": 3})),
        ("init_lora_weights", json!("pissa_niter_4")),
        ("init_lora_weights", json!("OLoRA")),
    ] {
        let mut settings: Value =
            serde_json::from_slice(&fs::read(source.join(config)).unwrap()).unwrap();
        settings[key] = value;
        fs::write(folder.path().join(config), settings.to_string()).unwrap();
        assert!(refusal("llama-tiny", folder.path()).contains(key), "{key}");
    }
}
