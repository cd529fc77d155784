//! Each setting and tensor of a model is followed or refused, in a folder and in a GGUF.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::Result;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{
    backend::reference::Reference,
    fixtures::{Golden, OPENPANGU, XING, XING_GGUF, assert_close, fixture},
    model::{
        Placement, Weights, check_tensors, open_checkpoint, read_config,
        testing::{Saved, cache_size},
    },
    weights::{GgufFile, RopeOverrides},
};

const LLAMA: &str = "llama-tiny";
const LLAMA_GGUF: &str = "llama-tiny/model-f16.gguf";
const V3: &str = "deepseek3-tiny";
const V3_GGUF: &str = "deepseek3-tiny/model-f16.gguf";

type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// A fixture's settings and tensors after an edit.
fn folder(model: &str, edit: impl FnOnce(&mut Map<String, Value>, &mut Stored)) -> TempDir {
    let mut config =
        serde_json::from_slice(&fs::read(fixture(model).join("config.json")).unwrap()).unwrap();
    let mut tensors = Stored::new();
    for path in fs::read_dir(fixture(model)).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_name().unwrap().to_string_lossy();
        if name.starts_with("model") && name.ends_with(".safetensors") {
            for (name, view) in SafeTensors::deserialize(&fs::read(&path).unwrap()).unwrap().iter()
            {
                tensors.insert(
                    name.to_owned(),
                    (view.dtype(), view.shape().into(), view.data().into()),
                );
            }
        }
    }
    edit(&mut config, &mut tensors);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), Value::from(config).to_string()).unwrap();
    let views = tensors.iter().map(|(name, (kind, shape, bytes))| {
        (name, TensorView::new(*kind, shape.clone(), bytes).unwrap())
    });
    fs::write(
        folder.path().join("model.safetensors"),
        safetensors::serialize(views, None).unwrap(),
    )
    .unwrap();
    folder
}

fn with_settings(model: &str, settings: &Value) -> TempDir {
    folder(model, |config, _| config.extend(settings.as_object().cloned().unwrap_or_default()))
}

fn gguf(name: &str, edit: impl FnOnce(&mut GgufFile)) -> Saved {
    let mut file = GgufFile::read(name);
    edit(&mut file);
    Saved::new(&file)
}

fn with_keys(name: &str, keys: Value) -> Saved {
    gguf(name, |file| file.metadata.extend(keys.as_object().unwrap().clone()))
}

/// After the prompt of `model`'s golden values.
fn last_logits(path: impl AsRef<Path>, model: &str, rope: RopeOverrides) -> Result<Vec<f32>> {
    let mut checkpoint = open_checkpoint(path.as_ref(), &[])?;
    checkpoint.rope = rope;
    let config = read_config(&checkpoint)?;
    let mut decoder = Weights::load(Placement::on(Reference), &config, &checkpoint, || ())?
        .with_kv_cache(cache_size(16))?;
    let key = if model == XING { "b.input_ids" } else { "input_ids" };
    let tokens = Golden::open(&format!("{model}/expected.safetensors")).tokens(key);
    let mut logits = decoder.run_sequence(&tokens, 128).trunk;
    Ok(logits.split_off(logits.len() - config.vocabulary))
}

fn logits(path: impl AsRef<Path>, model: &str) -> Vec<f32> {
    last_logits(path, model, RopeOverrides::default()).unwrap()
}

/// Why the model is refused, with no weight loaded.
#[track_caller]
fn refusal(path: impl AsRef<Path>) -> String {
    let check = |checkpoint| check_tensors(&read_config(&checkpoint)?, &checkpoint);
    format!("{:#}", open_checkpoint(path.as_ref(), &[]).and_then(check).expect_err("it loads"))
}

#[track_caller]
fn assert_as_in_transformers(logits: &[f32], case: &str) {
    assert_close(logits, &Golden::open("settings/expected.safetensors").floats(case), 2e-4, case);
}

#[test]
fn other_settings_give_transformers_logits() {
    let cases = fs::read(fixture("settings/cases.json")).unwrap();
    for (name, case) in serde_json::from_slice::<Map<String, Value>>(&cases).unwrap() {
        let model = case["model"].as_str().unwrap();
        let edited = folder(model, |config, _| {
            config.extend(case["with"].as_object().unwrap().clone());
            config.retain(|key, _| {
                !case["without"].as_array().is_some_and(|keys| keys.contains(&json!(key)))
            });
        });
        assert_as_in_transformers(&logits(edited, model), &name);
    }
}

#[test]
fn the_users_rope_and_a_ggufs_keys_mean_what_the_same_settings_do_in_a_folder() {
    let unscaled = |keys: Value| {
        gguf(LLAMA_GGUF, |file| {
            file.tensors.remove("rope_freqs.weight");
            let keys = keys.as_object().unwrap().iter();
            file.metadata
                .extend(keys.map(|(key, value)| (format!("llama.rope.{key}"), value.clone())));
        })
    };
    let none = RopeOverrides::default();
    let yarn = RopeOverrides {
        kind: Some("yarn"),
        factor: Some(4.0),
        original_context: Some(128.0),
        ..none
    };
    let plain_folder = with_settings(LLAMA, &json!({"rope_parameters": {"rope_theta": 500}}));
    for (rope, case) in [
        (RopeOverrides { theta: Some(2000.0), ..none }, "other base"),
        (RopeOverrides { factor: Some(4.0), ..none }, "linear"),
        (RopeOverrides { extrapolation: Some(0.0), ..yarn }, "linear"),
        (RopeOverrides { kind: Some("none"), ..yarn }, "plain"),
        (yarn, "yarn"),
        (
            RopeOverrides { beta_fast: Some(8.0), beta_slow: Some(2.0), ..yarn },
            "yarn with other betas",
        ),
        (
            RopeOverrides { magnitude: Some(1.0 / (1.0 + 0.1 * 4f64.ln())), ..yarn },
            "yarn with an attention factor",
        ),
    ] {
        assert_as_in_transformers(
            &last_logits(unscaled(json!({})).path(), LLAMA, rope).unwrap(),
            case,
        );
        assert_as_in_transformers(&last_logits(&plain_folder, LLAMA, rope).unwrap(), case);
    }
    let yarn_with = |key: &str, value: Value| json!({"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 128, key: value});
    for (keys, case) in [
        (json!({"scaling.factor": 4.0}), "linear"),
        (json!({"scale_linear": 4.0}), "linear"),
        (json!({"scaling.factor": 0.0}), "plain"),
        (yarn_with("scaling.yarn_truncate", json!(false)), "yarn untruncated"),
        (yarn_with("scaling.yarn_attn_factor", json!(1.0)), "yarn with an attention factor"),
    ] {
        assert_as_in_transformers(&logits(unscaled(keys).path(), LLAMA), case);
    }
    for file in [V3, V3_GGUF] {
        for (rope, case) in [
            (RopeOverrides { factor: Some(80.0), ..none }, "latent yarn stretched further"),
            (RopeOverrides { kind: Some("none"), ..none }, "latent plain"),
        ] {
            assert_as_in_transformers(&last_logits(fixture(file), V3, rope).unwrap(), case);
        }
    }
}

#[test]
fn a_setting_that_would_change_results_is_refused_by_name() {
    for (model, settings, name) in [
        (LLAMA, json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor = 0.5"),
        (
            LLAMA,
            json!({"rope_parameters": {"partial_rotary_factor": 0.5}}),
            "rope_parameters.partial_rotary_factor",
        ),
        (
            LLAMA,
            json!({"rope_parameters": {"full_attention": {"rope_theta": 9}}}),
            "rope_parameters.full_attention",
        ),
        (LLAMA, json!({"rope_scaling": {"type": "longrope"}}), "longrope"),
        (LLAMA, json!({"sliding_window": 16}), "--override-kv sliding_window=int:0"),
        (LLAMA, json!({"layer_types": ["full_attention", "sliding_attention"]}), "layer_types"),
        (LLAMA, json!({"mlp_bias": true}), "mlp_bias"),
        (LLAMA, json!({"is_causal": false}), "is_causal"),
        (LLAMA, json!({"hidden_act": "gelu"}), "hidden_act"),
        (LLAMA, json!({"tie_word_embeddings": false}), "lm_head.weight is missing"),
        (LLAMA, json!({"num_hidden_layers": 1}), "model.layers.1.input_layernorm.weight"),
        (LLAMA, json!({"quantization_config": {"quant_method": "awq"}}), "\"awq\""),
        (LLAMA, json!({"num_beams": 4}), "num_beams"),
        (V3, json!({"attention_bias": true}), "attention_bias"),
        (V3, json!({"mlp_layer_types": ["dense", "sparse", "dense"]}), "mlp_layer_types"),
        (XING, json!({"n_group": 2}), "n_group"),
        (OPENPANGU, json!({"use_mome": false}), "use_mome"),
        (OPENPANGU, json!({"dsa_layers": [0]}), "dsa_layers"),
        (OPENPANGU, json!({"block_post_layernorm_idx": [0]}), "block_post_layernorm_idx"),
    ] {
        let refusal = refusal(with_settings(model, &settings));
        assert!(refusal.contains(name), "{refusal}");
    }
    for (file, key, value) in [
        (LLAMA_GGUF, "llama.attention.causal", json!(false)),
        (LLAMA_GGUF, "llama.final_logit_softcapping", json!(30.0)),
        (V3_GGUF, "deepseek2.attention.temperature_scale", json!(0.1)),
        (V3_GGUF, "deepseek2.expert_used_count", json!([0, 4, 2])),
        (V3_GGUF, "prism.hadamard.version", json!(1)),
    ] {
        let refusal = refusal(with_keys(file, json!({key: value})).path());
        assert!(refusal.contains(key), "{refusal}");
    }
    let partial = with_keys(LLAMA_GGUF, json!({"llama.rope.dimension_count": 16}));
    assert!(refusal(partial.path()).contains("rope.dimension_count"));
}

#[test]
fn what_changes_nothing_still_loads() {
    let littered = folder(LLAMA, |config, tensors| {
        let junk = json!({
            "partial_rotary_factor": 1.0, "sliding_window": 4096, "layer_types": ["full_attention", "full_attention"],
            "clip_qkv": null, "unsloth_fixed": true, "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
            "num_beams": 1, "max_length": 20, "scale_emb": 12, "pretraining_tp": 2,
        });
        config.extend(junk.as_object().unwrap().clone());
        for (name, kind, bytes) in [
            ("steps", Dtype::I64, vec![1; 16]),
            ("model.layers.0.self_attn.rotary_emb.inv_freq", Dtype::F32, vec![1; 8]),
            ("model.layers.1.self_attn.o_proj.bias", Dtype::F32, vec![0; 8]),
        ] {
            tensors.insert(name.into(), (kind, vec![2], bytes));
        }
    });
    assert!(logits(littered, LLAMA) == logits(fixture(LLAMA), LLAMA));
    let keys = json!({"llama.attention.causal": true, "llama.pooling_type": 0, "llama.logit_scale": 0.0, "quantize.imatrix.file": "x"});
    assert!(
        logits(with_keys(LLAMA_GGUF, keys).path(), LLAMA) == logits(fixture(LLAMA_GGUF), LLAMA)
    );
}

#[test]
fn so_do_the_spare_settings_of_qwen3_coder() {
    const QWEN: &str = "qwen3_moe-tiny";
    let spare =
        json!({"use_qk_norm": true, "qkv_bias": false, "shared_expert_intermediate_size": 0});
    assert!(logits(with_settings(QWEN, &spare), QWEN) == logits(fixture(QWEN), QWEN));
}

#[test]
fn a_tensor_that_nothing_reads_is_refused_by_name() {
    for name in [
        "lm_head.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.1.mlp.down_proj.bias",
    ] {
        let extra = folder(LLAMA, |_, tensors| {
            _ = tensors.insert(name.into(), tensors["model.norm.weight"].clone())
        });
        assert!(refusal(extra).contains(name));
    }
    for name in ["blk.1.attn_output.bias", "blk.2.attn_q_b.scale", "blk.4.attn_norm.weight"] {
        let extra = gguf(XING_GGUF, |file| {
            _ = file.tensors.insert(name.into(), file.tensors["output_norm.weight"].clone())
        });
        assert!(refusal(extra.path()).contains(name));
    }
    let rounded =
        folder(LLAMA, |_, tensors| tensors.get_mut("model.norm.weight").unwrap().0 = Dtype::I16);
    assert!(refusal(rounded).contains("model.norm.weight: type I16"));
}

#[test]
fn each_layout_that_transformers_reads_gives_the_same_logits() {
    let only_a_head = folder(LLAMA, |_, tensors| {
        let shared = tensors.remove("model.embed_tokens.weight").unwrap();
        tensors.insert("lm_head.weight".into(), shared);
    });
    let no_prefix = folder(LLAMA, |_, tensors| {
        *tensors = tensors
            .iter()
            .map(|(name, tensor)| (name["model.".len()..].into(), tensor.clone()))
            .collect();
    });
    let doubles = folder(LLAMA, |_, tensors| {
        let (kind, _, bytes) = tensors.get_mut("model.norm.weight").unwrap();
        let widen = |&half| half::f16::from_le_bytes(half).to_f64().to_le_bytes();
        (*kind, *bytes) = (Dtype::F64, bytes.as_chunks().0.iter().flat_map(widen).collect());
    });
    let expected = logits(fixture(LLAMA), LLAMA);
    assert!(
        [only_a_head, no_prefix, doubles].iter().all(|edited| logits(edited, LLAMA) == expected)
    );

    let stacked = folder(V3, |_, tensors| {
        for layer in 1..3 {
            let experts = format!("model.layers.{layer}.mlp.experts");
            for (name, parts, shape) in
                [("gate_up", &["gate", "up"][..], [16, 64, 96]), ("down", &["down"], [16, 96, 32])]
            {
                let names = (0..16).flat_map(|expert| {
                    parts.iter().map(move |part| format!("{expert}.{part}_proj.weight"))
                });
                let bytes = names
                    .flat_map(|name| tensors.remove(&format!("{experts}.{name}")).unwrap().2)
                    .collect();
                tensors
                    .insert(format!("{experts}.{name}_proj"), (Dtype::BF16, shape.into(), bytes));
            }
        }
    });
    assert!(logits(stacked, V3) == logits(fixture(V3), V3));
}

#[test]
fn merged_queries_keys_and_values_give_the_same_logits() {
    let merged = gguf(LLAMA_GGUF, |file| {
        let [mut all, k, v] = ["q", "k", "v"]
            .map(|part| file.tensors.remove(&format!("blk.1.attn_{part}.weight")).unwrap());
        all.bytes = [&*all.bytes, &k.bytes, &v.bytes].concat().into();
        all.shape[0] += k.shape[0] + v.shape[0];
        file.tensors.insert("blk.1.attn_qkv.weight".into(), all);
    });
    assert!(logits(merged.path(), LLAMA) == logits(fixture(LLAMA_GGUF), LLAMA));
}

#[test]
fn a_file_that_declares_an_mtp_head_and_counts_none_runs_all_its_layers() {
    let mislabelled = with_keys(
        "xing4_0-tiny-gguf/trunk-bf16.gguf",
        json!({"xing4_0.block_count": 3, "xing4_0.nextn_predict_layers": 1}),
    );
    assert!(logits(mislabelled.path(), XING) == logits(fixture(XING_GGUF), XING));
}

#[test]
fn a_multimodal_folder_is_read_under_either_naming_and_as_its_text_models_type() {
    const MISTRAL: &str = "mistral3-tiny";
    let renamed = folder(MISTRAL, |_, tensors| {
        let rename = |name: String| match name.strip_prefix("language_model.model.") {
            Some(rest) => format!("model.language_model.{rest}"),
            None => format!("model.{name}"),
        };
        *tensors = std::mem::take(tensors).into_iter().map(|(name, t)| (rename(name), t)).collect();
    });
    assert!(logits(renamed, MISTRAL) == logits(fixture(MISTRAL), MISTRAL));
    let other =
        folder(MISTRAL, |config, _| config["text_config"]["model_type"] = json!("mistral4"));
    assert!(refusal(other).contains("\"mistral4\" is not supported"));
}
