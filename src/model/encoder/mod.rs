//! A BERT encoder, for embeddings and reranking.
//!
//! Each token attends to its whole input, so there is no KV cache, and an input goes through in one
//! pass. Several inputs share that pass, without padding.

mod classifier;
mod config;

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use self::classifier::Classifier;
pub use self::config::{ARCHITECTURES, DIALECT, EncoderConfig};
use crate::{
    backend::{EncoderOps, LayerNorm, reference::Reference},
    pooling::{Pooler, Pooling},
    token::TypedTokens,
    weights::{Checkpoint, Embedding, HostMatrix},
};

/// Heads for other tasks, which do not change the hidden states.
const OTHER_HEADS: [&str; 4] = ["cls.", "pooler.", "classifier.", "lm_head."];

pub struct Encoder<B: EncoderOps> {
    backend: B,
    config: EncoderConfig,
    pooling: Pooling,
    tokens: Embedding,
    /// `[positions, hidden]` and `[types, hidden]`
    positions: Vec<f32>,
    types: Vec<f32>,
    first_norm: LayerNorm<B>,
    layers: Vec<Layer<B>>,
    classifier: Option<Classifier>,
    buffers: [B::Buffer; 7],
}

struct Linear<B: EncoderOps> {
    matrix: B::Matrix,
    bias: B::Vector,
}

struct Layer<B: EncoderOps> {
    /// For the queries, the keys and the values.
    inputs: [Linear<B>; 3],
    output: Linear<B>,
    attention_norm: LayerNorm<B>,
    up: Linear<B>,
    down: Linear<B>,
    norm: LayerNorm<B>,
}

impl EncoderConfig {
    /// Runs the loader without moving any matrix, so a tensor that is missing, misshapen or left over is
    /// named at once.
    pub fn check_tensors(self, checkpoint: &Checkpoint, pooling: Pooling) -> Result<()> {
        let dry_run = checkpoint.dry_run();
        Encoder::load(Reference, &dry_run, self, pooling)?;
        for tensor in dry_run.unread_tensors() {
            let is_harmless = tensor.is_blank
                || tensor.name.ends_with("position_ids")
                || OTHER_HEADS.iter().any(|head| tensor.name.starts_with(head));
            ensure!(
                is_harmless,
                "BERT has no use for tensor {:.120}, so its results would be wrong",
                tensor.name
            );
        }
        Ok(())
    }
}

impl<B: EncoderOps> Encoder<B> {
    pub fn load(
        backend: B,
        checkpoint: &Checkpoint,
        config: EncoderConfig,
        pooling: Pooling,
    ) -> Result<Self> {
        let EncoderConfig { hidden, intermediate, .. } = config;
        let vector =
            |name: String, len| anyhow::Ok(backend.load_vector(checkpoint.vector(&name, len)?));
        let table = |name: &str, rows| checkpoint.matrix(name, [rows, hidden]);
        let norm = |name: String| {
            let [weight, bias] =
                ["weight", "bias"].map(|part| vector(format!("{name}.{part}"), hidden));
            anyhow::Ok(LayerNorm { weight: weight?, bias: bias?, epsilon: config.norm_epsilon })
        };
        let layer = |number| {
            let linear = |role: &str, shape: [usize; 2]| {
                let name = format!("blk.{number}.{role}");
                let matrix = checkpoint.matrix(&format!("{name}.weight"), shape)?;
                let matrix = backend.load_matrix(&checkpoint.for_device(&[matrix]));
                let bias = vector(format!("{name}.bias"), shape[0])?;
                anyhow::Ok(Linear {
                    matrix: matrix.with_context(|| format!("tensor {name}"))?,
                    bias,
                })
            };
            let square = |role| linear(role, [hidden, hidden]);
            Ok(Layer {
                inputs: [square("attn_q")?, square("attn_k")?, square("attn_v")?],
                output: square("attn_output")?,
                attention_norm: norm(format!("blk.{number}.attn_output_norm"))?,
                up: linear("ffn_up", [intermediate, hidden])?,
                down: linear("ffn_down", [hidden, intermediate])?,
                norm: norm(format!("blk.{number}.layer_output_norm"))?,
            })
        };
        let positions = table("position_embd.weight", config.first_position + config.context)?;
        let types = checkpoint.rows("token_types.weight").unwrap_or(1).max(1);
        Ok(Self {
            classifier: (pooling == Pooling::Rank)
                .then(|| Classifier::load(checkpoint, &config))
                .transpose()?,
            tokens: Embedding::new(table("token_embd.weight", config.vocabulary)?)?,
            positions: positions.take_rows(config.first_position, config.context).to_f32(),
            types: table("token_types.weight", types)?.to_f32(),
            first_norm: norm("token_embd_norm".to_owned())?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            buffers: [(); _].map(|()| backend.buffer(0, 1)),
            backend,
            config,
            pooling,
        })
    }

    /// Each input's pooled vector, or its score. No input may be empty or longer than the context.
    pub fn run(&mut self, inputs: &[&TypedTokens]) -> Result<Vec<Vec<f32>>> {
        let (embedded, spans) = self.embed(inputs)?;
        let Self { backend, config, buffers, .. } = self;
        let [x, queries, keys, values, attended, wide, update] = buffers;
        backend.upload_rows(&embedded, 1, x);
        backend.add_and_norm(x, None, &self.first_norm);
        for Layer { inputs: [q, k, v], output, attention_norm, up, down, norm } in &self.layers {
            backend.project(x, [&q.matrix, &k.matrix, &v.matrix], [queries, keys, values]);
            let biased = [(&*queries, &q.bias), (&*keys, &k.bias), (&*values, &v.bias)];
            backend.attend_both_ways(biased, config.heads, &spans, attended);
            backend.project(attended, [&output.matrix], [update]);
            backend.add_and_norm(x, Some((update, &output.bias)), attention_norm);
            backend.project(x, [&up.matrix], [wide]);
            backend.gelu(wide, &up.bias);
            backend.project(wide, [&down.matrix], [update]);
            backend.add_and_norm(x, Some((update, &down.bias)), norm);
        }
        let pool = |rows: Range<usize>| {
            let (mut pooler, Range { start, end }) =
                (Pooler::new(self.pooling, config.hidden), self.pooling.positions(rows.len()));
            pooler.push(backend.read(x, rows.start + start..rows.start + end)?);
            Ok(match &self.classifier {
                Some(classifier) => vec![classifier.score(&pooler.finish())],
                None => pooler.finish(),
            })
        };
        spans.into_iter().map(pool).collect()
    }

    /// The sums of the token, position and type embeddings, and each input's rows among them.
    fn embed(&self, inputs: &[&TypedTokens]) -> Result<(HostMatrix, Vec<Range<usize>>)> {
        let hidden = self.config.hidden;
        let ids =
            Vec::from_iter(inputs.iter().flat_map(|input| &input.tokens).map(|token| token.0));
        let (mut sums, mut spans, mut first) = (self.tokens.rows(&ids)?.to_f32(), Vec::new(), 0);
        for TypedTokens { tokens, second_text } in inputs {
            let rows = sums[first * hidden..].chunks_exact_mut(hidden).take(tokens.len());
            for (at, (sum, position)) in rows.zip(self.positions.chunks_exact(hidden)).enumerate() {
                let is_second = at >= *second_text && self.types.len() > hidden;
                let kind = &self.types[usize::from(is_second) * hidden..];
                sum.iter_mut()
                    .zip(kind)
                    .zip(position)
                    .for_each(|((sum, a), b)| *sum = *sum + a + b);
            }
            spans.push(first..first + tokens.len());
            first += tokens.len();
        }
        Ok((HostMatrix::from_f32(&sums, hidden), spans))
    }
}
