//! The layouts that published files come in, and files that are damaged.

use std::fs;

use serde_json::json;

use super::{PAGES, cpu};
use crate::{
    fixtures::{Golden, XING, XING_GGUF, fixture},
    model::open_checkpoint,
    model::testing::{Saved, load, sequence_rows},
    text::{ChatTemplate, Tokenizer},
    weights::GgufFile,
};

fn logits(path: &str) -> (Vec<f32>, Vec<f32>) {
    let logits = load(cpu(), &[path], PAGES)
        .unwrap()
        .run_sequence(&Golden::xing().tokens("b.input_ids"), 13);
    (logits.trunk, logits.draft)
}

fn edited(edit: impl FnOnce(&mut GgufFile)) -> Saved {
    let mut file = GgufFile::read(XING_GGUF);
    edit(&mut file);
    Saved::new(&file)
}

fn error(path: &str) -> String {
    format!("{:#}", load(cpu(), &[path], PAGES).err().unwrap())
}

#[test]
fn a_split_file_opens_from_any_shard_and_a_missing_one_is_named() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), GgufFile::read(XING_GGUF));
    let path = |shard: usize| folder.path().join(format!("x-{:05}-of-00003.gguf", shard + 1));
    for shard in 0..3 {
        let mut metadata = if shard == 0 { whole.metadata.clone() } else { Default::default() };
        metadata.insert("split.count".into(), json!(3));
        GgufFile {
            metadata,
            tensors: whole.tensors.clone().into_iter().skip(shard).step_by(3).collect(),
        }
        .write(&path(shard));
    }
    assert!(
        [0, 2].into_iter().all(|shard| logits(path(shard).to_str().unwrap()) == logits(XING_GGUF))
    );
    fs::remove_file(path(1)).unwrap();
    assert!(
        error(path(0).to_str().unwrap()).starts_with("shard x-00002-of-00003.gguf: No such file")
    );
}

#[test]
fn merged_gate_and_up_give_the_same_logits() {
    let merged = edited(|file| {
        for layer in 1..4 {
            let name = |role| format!("blk.{layer}.ffn_{role}_exps.weight");
            let [mut gate, up] =
                ["gate", "up"].map(|role| file.tensors.remove(&name(role)).unwrap());
            let experts =
                gate.bytes.chunks(gate.bytes.len() / 8).zip(up.bytes.chunks(up.bytes.len() / 8));
            gate.bytes = Vec::from_iter(experts.flat_map(|(gate, up)| [gate, up].concat())).into();
            gate.shape[1] *= 2;
            file.tensors.insert(name("gate_up"), gate);
        }
    });
    assert!(logits(merged.path()) == logits(XING_GGUF));
}

#[test]
fn optional_tensors_have_their_defaults() {
    let stand_ins = [
        ("output.weight", "token_embd.weight"),
        ("blk.3.nextn.embed_tokens.weight", "token_embd.weight"),
        ("blk.3.nextn.shared_head_head.weight", "token_embd.weight"),
        ("blk.3.nextn.shared_head_norm.weight", "output_norm.weight"),
    ];
    let spelled_out = edited(|file| {
        for (name, stand_in) in stand_ins {
            file.tensors.insert(name.into(), file.tensors[stand_in].clone());
        }
        file.tensors.get_mut("blk.1.exp_probs_b.bias").unwrap().bytes = vec![0; 32].into();
    });
    let left_out = edited(|file| {
        file.tensors.retain(|name, _| {
            stand_ins.iter().all(|pair| pair.0 != name) && name != "blk.1.exp_probs_b.bias"
        });
        file.metadata.remove("xing4_0.expert_gating_func");
        file.metadata["xing4_0.expert_feed_forward_length"] = json!([0, 32, 32, 32]);
    });
    assert!(logits(left_out.path()) == logits(spelled_out.path()));
}

#[test]
fn a_file_that_counts_an_mtp_head_but_lacks_it_is_a_trunk() {
    let trunk = edited(|file| file.tensors.retain(|name, _| !name.starts_with("blk.3.")));
    assert!(logits(trunk.path()) == (logits(XING_GGUF).0, Vec::new()));
}

#[test]
fn a_folder_as_windows_saves_it_reads_the_same() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture(XING).join("model.safetensors"), folder.path().join("model.safetensors"))
        .unwrap();
    let config = fs::read_to_string(fixture(XING).join("config.json")).unwrap();
    fs::write(
        folder.path().join("config.json"),
        format!("\u{feff}{}", config.replace('\n', "\r\n")),
    )
    .unwrap();
    assert!(logits(folder.path().to_str().unwrap()) == logits(XING));
}

#[test]
fn a_file_that_changes_after_loading_gives_the_same_logits_or_an_error_that_names_it() {
    let tokens = Golden::xing().tokens("b.input_ids");
    let folder = tempfile::tempdir().unwrap();
    let (path, original) =
        (folder.path().join("model.gguf"), fs::read(fixture(XING_GGUF)).unwrap());
    let other = Vec::from_iter(original.iter().map(|byte| byte ^ 1));
    for (content, is_moved, is_same) in [
        (&other[..], true, true),
        (&original, false, true),
        (&other, false, false),
        (&[], false, false),
    ] {
        fs::write(&path, &original).unwrap();
        let mut decoder = load(cpu(), &[path.to_str().unwrap()], PAGES).unwrap();
        let written = if is_moved { path.with_extension("new") } else { path.clone() };
        fs::write(&written, content).and_then(|()| fs::rename(&written, &path)).unwrap();
        if is_same {
            let after = decoder.run_sequence(&tokens, 13);
            assert!((after.trunk, after.draft) == logits(XING_GGUF));
        } else {
            let error = decoder.begin(sequence_rows(&tokens, 0..5)).err().unwrap();
            assert!(
                error.to_string().starts_with(&format!("{} can no longer be read", path.display()))
            );
        }
    }
}

#[test]
fn what_cannot_be_run_is_refused_with_its_cause() {
    let with = |key: &str, value| error(edited(|file| file.metadata[key] = value).path());
    assert!(
        with("general.architecture", json!("mamba"))
            .starts_with("architecture \"mamba\" is not supported")
    );
    assert!(with("xing4_0.expert_group_count", json!(3)).contains("n_group"));
    assert!(with("xing4_0.expert_gating_func", json!(3)).contains("scoring function"));
    assert!(with("xing4_0.attention.head_count", json!(0)).contains("num_attention_heads"));
    assert!(
        with("xing4_0.embedding_length", json!(64))
            .contains("token_embd.weight has shape [768, 128]")
    );
    let incomplete = edited(|file| _ = file.tensors.remove("blk.2.attn_q_b.weight"));
    assert_eq!(error(incomplete.path()), "tensor blk.2.attn_q_b.weight is missing");
    assert!(error("xing4_0-tiny-gguf/mtp-bf16.gguf").contains("pass it with -md"));
}

#[test]
fn a_damaged_header_is_an_error_or_harmless_but_never_a_panic() {
    const HEADER_BYTES: usize = 26_000;
    let (original, mut rng) = (fs::read(fixture(XING_GGUF)).unwrap(), fastrand::Rng::with_seed(11));
    let (file, mut refusals) = (tempfile::NamedTempFile::new().unwrap(), 0);
    let path = file.path().to_str().unwrap();
    for round in 0..400 {
        let mut bytes = original.clone();
        // The settings come first, and are a small part of the header.
        let at = rng.usize(..if round % 2 == 0 { 2200 } else { HEADER_BYTES });
        bytes[at] = [0, 1, 0x7f, 0xff, rng.u8(..)][round % 5];
        fs::write(path, &bytes).unwrap();
        let run = || -> anyhow::Result<()> {
            load(cpu(), &[path], 1)?.run_sequence(&Golden::xing().tokens("b.input_ids")[..3], 3);
            let checkpoint = open_checkpoint(file.path(), &[])?;
            Tokenizer::new(checkpoint.text()?, 768)?;
            ChatTemplate::new(checkpoint.text()?, None).map(drop)
        };
        refusals += usize::from(run().is_err());
    }
    assert!(refusals > 100);
    for len in [5, 24, 3000, HEADER_BYTES, original.len() - 100] {
        fs::write(path, &original[..len]).unwrap();
        assert!(error(path).contains("the file is cut off"), "{len}");
    }
}
