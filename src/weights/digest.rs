//! SHA-256 digests of whole models and files, by content.
//!
//! SHA-256 is serial, so the bytes are hashed in pieces on all cores, and then the pieces' digests are
//! hashed in order. Each piece leaves resident memory as soon as it is done.

use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::tensor::{Bytes, Tensor};

const PIECE_BYTES: usize = 4 << 20;

/// Covers `settings`, and each tensor's name, format, shape and bytes, in whatever order the tensors
/// come. `on_hashed` is told how many more bytes are done.
pub fn of_model<'a>(
    settings: &str,
    tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
    on_hashed: impl Fn(usize) + Sync,
) -> [u8; 32] {
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|&(name, _)| name);
    let mut outline = Sha256::new_with_prefix(Sha256::digest(settings));
    for (name, Tensor { format, shape, bytes }) in &tensors {
        outline.update(format!("{name:?} {format:?} {shape:?} {}\n", bytes.len()));
    }
    let contents = of_bytes(tensors.iter().map(|(_, tensor)| &tensor.bytes), on_hashed);
    outline.chain_update(contents).finalize().into()
}

pub fn of_file(path: &Path) -> Result<[u8; 32]> {
    Ok(of_bytes([&Bytes::map(path)?], |_| ()))
}

fn of_bytes<'a>(
    parts: impl IntoIterator<Item = &'a Bytes>,
    on_hashed: impl Fn(usize) + Sync,
) -> [u8; 32] {
    let pieces = Vec::from_iter(parts.into_iter().flat_map(|part| {
        let piece = |start| part.slice(start..part.len().min(start + PIECE_BYTES));
        (0..part.len()).step_by(PIECE_BYTES).map(piece)
    }));
    let hash = |piece: &Bytes| {
        let digest: [u8; 32] = Sha256::digest(&**piece).into();
        piece.release();
        on_hashed(piece.len());
        digest
    };
    let digests: Vec<[u8; 32]> = pieces.par_iter().map(hash).collect();
    Sha256::digest(digests.as_flattened()).into()
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use serde_json::json;

    use super::*;
    use crate::{quant::Format, weights::Checkpoint};

    fn checkpoint(name: &str, format: Format, shape: [usize; 2], last_byte: u8) -> Checkpoint {
        let mut bytes = vec![0; PIECE_BYTES + 4];
        bytes[PIECE_BYTES + 3] = last_byte;
        let small = Tensor { format: Format::F32, shape: vec![1], bytes: vec![0; 4].into() };
        let mut tensors = HashMap::from_iter((0..9).map(|i| (i.to_string(), small.clone())));
        tensors
            .insert(name.to_owned(), Tensor { format, shape: shape.into(), bytes: bytes.into() });
        Checkpoint::in_memory(json!({"rms_norm_eps": 1e-6}), tensors)
    }

    #[test]
    fn equal_models_have_one_digest_and_any_difference_changes_it() {
        const LEN: usize = PIECE_BYTES / 2 + 2;
        let usual = || checkpoint("a", Format::F16, [1, LEN], 0);
        let changed = |change: fn(&mut Checkpoint)| {
            let mut checkpoint = usual();
            change(&mut checkpoint);
            checkpoint
        };
        let different = [
            usual(),
            checkpoint("b", Format::F16, [1, LEN], 0),
            checkpoint("a", Format::Bf16, [1, LEN], 0),
            checkpoint("a", Format::F16, [LEN, 1], 0),
            checkpoint("a", Format::F16, [1, LEN], 1),
            changed(|checkpoint| checkpoint.quantize_on_load = true),
            changed(|checkpoint| checkpoint.rope.theta = Some(5.0)),
            Checkpoint::in_memory(json!({"rms_norm_eps": 1e-5}), HashMap::new()),
            Checkpoint::in_memory(json!({"rms_norm_eps": 1e-6}), HashMap::new()),
        ];
        let digests = HashSet::<_>::from_iter(different.iter().map(|model| model.digest(|_| ())));
        assert_eq!(digests.len(), different.len());
        assert!(digests.contains(&changed(|model| model.max_tokens = Some(9)).digest(|_| ())));
    }
}
