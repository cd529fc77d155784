//! The feed-forward sub-block: one SwiGLU, or a mixture of experts (MoE).

use anyhow::Result;

use crate::{
    backend::{Backend, Glu, Moe},
    model::{
        loader::Loader,
        spec::{FeedForwardSpec, MoeSpec},
        workspace::Workspace,
    },
};

pub enum FeedForward<B: Backend> {
    Dense(Glu<B::Matrix>),
    Moe(Moe<B>),
}

impl<B: Backend> FeedForward<B> {
    pub fn load(loader: &Loader<B>, spec: FeedForwardSpec) -> Result<Self> {
        Ok(match spec {
            FeedForwardSpec::Dense { width } => {
                Self::Dense(load_glu(loader, "", width, |role, shape| {
                    loader.adapted_matrix(role, shape)
                })?)
            }
            FeedForwardSpec::Moe(moe) => Self::Moe(load_moe(loader, moe)?),
        })
    }

    pub fn forward(&self, Workspace { backend, buffers: b, .. }: &mut Workspace<B>) {
        match self {
            Self::Dense(glu) => backend.glu(&b.normed, glu, &mut b.update),
            Self::Moe(moe) => backend.moe(&b.normed, moe, &mut b.update),
        }
    }
}

fn load_glu<B: Backend, M>(
    loader: &Loader<B>,
    suffix: &str,
    width: usize,
    load: impl Fn(&str, [usize; 2]) -> Result<M>,
) -> Result<Glu<M>> {
    let hidden = loader.config.hidden;
    Ok(Glu {
        gate: load(&format!("ffn_gate{suffix}"), [width, hidden])?,
        up: load(&format!("ffn_up{suffix}"), [width, hidden])?,
        down: load(&format!("ffn_down{suffix}"), [hidden, width])?,
    })
}

fn load_moe<B: Backend>(loader: &Loader<B>, spec: MoeSpec) -> Result<Moe<B>> {
    const BIAS: &str = "exp_probs_b.bias";
    const MERGED: &str = "ffn_gate_up_exps";
    let (MoeSpec { experts: count, width, shared_width, routing }, hidden) =
        (spec, loader.config.hidden);
    let [gate, up] = if loader.has(MERGED) {
        let merged = loader.host_stack(MERGED, [count, 2 * width, hidden])?;
        [0, width].map(|first| Ok(merged.iter().map(|both| both.take_rows(first, width)).collect()))
    } else {
        ["ffn_gate_exps", "ffn_up_exps"].map(|role| loader.host_stack(role, [count, width, hidden]))
    };
    let down = loader.host_stack("ffn_down_exps", [count, hidden, width])?;
    let experts = Glu { gate: gate?, up: up?, down }
        .try_map(|stack| Ok(loader.checkpoint.for_device(&stack)))?;
    Ok(Moe {
        router: loader.gate("ffn_gate_inp", [count, hidden])?,
        bias: if loader.has(BIAS) {
            loader.vector(BIAS, count)?
        } else {
            loader.backend.load_vector(vec![0.0; count])
        },
        routing,
        experts: loader.backend.load_experts(experts, loader.experts_place())?,
        shared: (shared_width > 0)
            .then(|| {
                load_glu(loader, "_shexp", shared_width, |role, shape| loader.matrix(role, shape))
            })
            .transpose()?,
    })
}
