//! `xingserve bench --check-repeats`: whether a reply is the same to the bit in every situation, with
//! the model and the devices at hand.

use std::{iter, sync::Arc};

use anyhow::{Result, anyhow, ensure};

use crate::{
    engine::{CacheScope, Choice, Engine, Finish, Limits, Request, RequestOptions, Tenant},
    sampling::{Report, Sampled, Sampler, SamplerSettings},
    token::TokenId,
};

/// Answers the last of `prompts` alone, then beside the others and with drafts, and then from the prefix
/// cache. The log-probabilities are compared too.
pub fn check_repeats(
    engine: &Engine,
    vocabulary: usize,
    prompts: &[Vec<TokenId>],
    max_tokens: usize,
) -> Result<()> {
    let report = Some(Report { alternatives: 5, after_chain: false });
    let settings = Arc::new(SamplerSettings { report, ..SamplerSettings::default() });
    let limits = Limits { context: engine.config.scheduler.context, vocabulary };
    let choice = |tokens: &Vec<TokenId>| {
        let prompt = limits.check(tokens.clone()).map_err(|_| anyhow!("the prompt is too long"))?;
        let prompt = prompt.with_messages(iter::once(0..tokens.len()));
        Ok(Choice { sampler: Sampler::new(Arc::clone(&settings), 0, tokens), prompt })
    };
    let last_reply = |prompts: &[Vec<TokenId>], reuse_prefix, speculate| -> Result<Vec<Sampled>> {
        let options = RequestOptions {
            max_tokens,
            stop_tokens: Vec::new(),
            score_prompt: false,
            pooling: None,
            reuse_prefix,
            tenant: Tenant::default(),
            cache_scope: CacheScope::new(Tenant::default(), "repeats"),
            speculate,
        };
        let choices = prompts.iter().map(choice).collect::<Result<_>>()?;
        let backlog = prompts.iter().map(Vec::len).sum::<usize>() + max_tokens;
        let mut reply = Vec::new();
        for mut stream in engine.submit(Request { options, choices }, backlog) {
            let steps = Vec::from_iter(iter::from_fn(|| Some(stream.blocking_recv()?.progress)));
            let finish = steps.last().and_then(|last| last.finish);
            ensure!(finish == Some(Finish::Length), "a reply failed: {finish:?}");
            reply = steps.into_iter().flat_map(|step| step.outcome.sampled).collect();
        }
        Ok(reply)
    };
    let last = &prompts[prompts.len() - 1..];
    let alone = last_reply(last, true, false)?;
    ensure!(last_reply(prompts, false, true)? == alone, "a reply changed beside other requests");
    ensure!(last_reply(last, true, true)? == alone, "a reply changed after a prefix hit");
    Ok(())
}
