//! Matches the results of tools to their calls.

use std::collections::{HashMap, VecDeque};

use super::turns::{PastCall, Role, Turn};

/// Puts each tool result after its call, in the order of the calls. Most templates print no ids, so
/// the model can match a result to its call only by its place.
pub fn with_results_in_order(turns: &[Turn]) -> Vec<Turn> {
    let mut rounds: Vec<ToolRound> = Vec::new();
    // For each id, the calls that wait for a result: the index in `rounds`, and the index among
    // that round's calls.
    let mut unanswered: HashMap<&str, VecDeque<(usize, usize)>> = HashMap::new();
    for turn in turns {
        if turn.role == Role::Tool
            && let Some(latest) = rounds.len().checked_sub(1)
        {
            let places = turn.tool_call_id.as_deref().and_then(|id| unanswered.get_mut(id));
            match places.and_then(VecDeque::pop_front) {
                Some((round, call)) => rounds[round].results[call] = Some(turn),
                None => rounds[latest].unmatched.push(turn),
            }
            continue;
        }
        // A result that comes after the conversation has moved on stays where it is.
        if turn.role == Role::Assistant && rounds.last().is_some_and(|r| r.turn.role == Role::User)
        {
            unanswered = HashMap::new();
        }
        let mut own: HashMap<&str, VecDeque<_>> = HashMap::new();
        for (index, call) in turn.tool_calls.iter().enumerate() {
            if let Some(id) = &call.id {
                own.entry(id).or_default().push_back((rounds.len(), index));
            }
        }
        unanswered.extend(own);
        let results = vec![None; turn.tool_calls.len()];
        rounds.push(ToolRound { turn, results, unmatched: Vec::new() });
    }
    rounds.into_iter().flat_map(ToolRound::into_turns).collect()
}

/// A turn and the results that follow it.
struct ToolRound<'a> {
    turn: &'a Turn,
    /// For each call, the result that has its id.
    results: Vec<Option<&'a Turn>>,
    /// Results with no id, or with one that no call is waiting for.
    unmatched: Vec<&'a Turn>,
}

impl ToolRound<'_> {
    /// Gives the unmatched results to the calls that still lack one: by the tool's name if a result
    /// has it, and otherwise in order. A gap before a later result is filled with "[no result]".
    fn into_turns(self) -> Vec<Turn> {
        let Self { turn, mut results, unmatched } = self;
        let mut free: HashMap<&str, VecDeque<usize>> = HashMap::new();
        for (index, call) in
            turn.tool_calls.iter().enumerate().filter(|(i, _)| results[*i].is_none())
        {
            free.entry(&call.name).or_default().push_back(index);
        }
        let mut rest = VecDeque::new();
        for result in unmatched {
            match result.name.as_deref().and_then(|name| free.get_mut(name)?.pop_front()) {
                Some(call) => results[call] = Some(result),
                None => rest.push_back(result),
            }
        }
        results.iter_mut().for_each(|result| *result = result.or_else(|| rest.pop_front()));
        while results.pop_if(|result| result.is_none()).is_some() {}

        let missing = |call: &PastCall| Turn::result(call.id.clone(), "[no result]".to_owned());
        let results = results.into_iter().zip(&turn.tool_calls);
        let results =
            results.map(|(result, call)| result.cloned().unwrap_or_else(|| missing(call)));
        [turn.clone()].into_iter().chain(results).chain(rest.into_iter().cloned()).collect()
    }
}
