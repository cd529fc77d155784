//! A checkpoint in FP8 with block scales, against the same weights spelled out in f32.

use std::fs;

use safetensors::{Dtype, SafeTensors, serialize_to_file, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{PAGES, cpus, golden::F16_CACHE};
use crate::{
    backend::{Backend, reference::Reference},
    fixtures::{Golden, XING, assert_close, fixture},
    model::open_checkpoint,
    model::testing::load,
    quant::Format,
};

/// The size of a tile that shares a scale. It does not divide all of the fixture's matrices, so some
/// tiles are partial.
const TILE: [usize; 2] = [48, 64];

fn e4m3(code: u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let size =
        if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
    if code > 127 { -size } else { size }
}

/// The Xing4.0 fixture, rounded: as FP8, and as F32. Without a `tile`, each matrix has one scale.
fn rounded_fixture(tile: Option<[usize; 2]>) -> [TempDir; 2] {
    let file = fs::read(fixture(XING).join("model.safetensors")).unwrap();
    let (mut stored, sizes) = ([Vec::new(), Vec::new()], Vec::from_iter((0..127).map(e4m3)));
    for (name, tensor) in SafeTensors::deserialize(&file).unwrap().tensors() {
        let shape = tensor.shape().to_vec();
        if !name.contains("_proj") {
            stored.iter_mut().for_each(|all| {
                all.push((name.clone(), tensor.dtype(), shape.clone(), tensor.data().to_vec()))
            });
            continue;
        }
        let mut weights = vec![0.0; shape[0] * shape[1]];
        Format::Bf16.dequantize(tensor.data(), &mut weights);
        let [height, width] = tile.unwrap_or([shape[0], shape[1]]);
        let grid = vec![shape[0].div_ceil(height), shape[1].div_ceil(width)];
        let rectangle = |i: usize| i / shape[1] / height * grid[1] + i % shape[1] / width;
        let mut scales = vec![0f32; grid[0] * grid[1]];
        for (i, weight) in weights.iter().enumerate() {
            scales[rectangle(i)] = scales[rectangle(i)].max(weight.abs() / 448.0);
        }
        let mut codes = Vec::new();
        for (i, weight) in weights.iter_mut().enumerate() {
            let scale = scales[rectangle(i)];
            let size = sizes.partition_point(|size| size * scale < weight.abs()).min(126);
            codes.push(size as u8 | u8::from(*weight < 0.0) << 7);
            *weight = e4m3(codes[i]) * scale;
        }
        stored[0].push((
            format!("{name}_scale_inv"),
            Dtype::F32,
            if tile.is_some() { grid } else { Vec::new() },
            bytemuck::cast_slice(&scales).to_vec(),
        ));
        stored[0].push((name.clone(), Dtype::F8_E4M3, shape.clone(), codes));
        stored[1].push((name, Dtype::F32, shape, bytemuck::cast_slice(&weights).to_vec()));
    }
    let mut config: Value =
        serde_json::from_slice(&fs::read(fixture(XING).join("config.json")).unwrap()).unwrap();
    config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": tile});
    stored.map(|tensors| {
        let folder = tempfile::tempdir().unwrap();
        let views = tensors.iter().map(|(name, dtype, shape, data)| {
            (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        folder
    })
}

pub fn check_fp8<B: Backend>(backends: impl Iterator<Item = B>) {
    check_with_tile(backends, Some(TILE));
}

fn check_with_tile<B: Backend>(backends: impl Iterator<Item = B>, tile: Option<[usize; 2]>) {
    let ([fp8, wide], tokens) = (rounded_fixture(tile), Golden::xing().tokens("b.input_ids"));
    let matrix = open_checkpoint(fp8.path(), &[])
        .unwrap()
        .matrix("blk.0.ffn_up.weight", [160, 128])
        .unwrap();
    assert_eq!(matrix.bytes.len(), 160 * 128 * 9 / 8);
    let expected =
        load(Reference, &[wide.path().to_str().unwrap()], PAGES).unwrap().run_sequence(&tokens, 13);
    for backend in backends {
        let actual =
            load(backend, &[fp8.path().to_str().unwrap()], PAGES).unwrap().run_sequence(&tokens, 5);
        assert_close(&actual.trunk, &expected.trunk, F16_CACHE, "trunk");
        assert_close(&actual.draft, &expected.draft, F16_CACHE, "draft");
    }
}

#[test]
fn fp8_gives_the_logits_of_its_weights_in_f32() {
    check_fp8([Reference].into_iter());
    check_fp8(cpus());
}

#[test]
fn so_it_does_with_one_scale_for_each_matrix() {
    check_with_tile([Reference].into_iter(), None);
}
