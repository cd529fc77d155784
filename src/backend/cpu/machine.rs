//! What every CPU op runs on: the threads, and the kernels for this processor.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::{kernels::Kernels, matmul_plan::MatmulPlan, pool::Pool, profiler::Profiler};

pub struct Machine {
    pub pool: Pool,
    pub kernels: Arc<dyn Kernels>,
    pub profiler: Profiler,
    /// Reused from one matrix product to the next.
    pub plan: MatmulPlan,
}

impl Machine {
    pub fn new(threads: usize, kernels: Box<dyn Kernels>) -> Result<Self> {
        let profiler = Profiler::default();
        let pool = Pool::new(threads, profiler.clone())
            .with_context(|| format!("cannot start {threads} threads"))?;
        Ok(Self { pool, kernels: kernels.into(), profiler, plan: MatmulPlan::default() })
    }

    /// Another machine on the same threads.
    pub fn sibling(&self) -> Self {
        let Self { pool, kernels, profiler, .. } = self;
        let (pool, kernels, profiler) = (pool.clone(), Arc::clone(kernels), profiler.clone());
        Self { pool, kernels, profiler, plan: MatmulPlan::default() }
    }
}
