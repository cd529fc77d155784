//! Finds another quantisation in a repository, for a model that is too large for the machine.

use std::{cell::RefCell, fmt};

use anyhow::Result;

use super::{
    choose::{self, ModelFiles},
    download::{Download, Room},
    preview,
};

/// The error for a model that does not fit in memory.
#[derive(Debug)]
pub struct TooLarge {
    pub shortage: String,
    /// Flags, any one of which would help.
    pub remedies: Vec<String>,
    /// The flags for a model of the same repository that would fit.
    pub smaller_model: Option<String>,
}

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let smaller = self.smaller_model.as_deref().unwrap_or("a smaller quantisation or model");
        let remedies = Vec::from_iter(self.remedies.iter().map(String::as_str).chain([smaller]));
        write!(f, "the model does not fit: {}; try {}", self.shortage, remedies.join(", or "))
    }
}

impl std::error::Error for TooLarge {}

impl Download<'_> {
    /// The flags for the largest of the `listed` GGUF models that fits with room to spare, or else for the
    /// smallest if that fits at all. Only the headers of a few are read.
    pub fn smaller_model(&self, listed: &[String]) -> Option<String> {
        let describe = |shards: &[String]| -> Result<Vec<_>> {
            shards.iter().map(|name| self.client.describe(self.commit, name)).collect()
        };
        let mut models = Vec::from_iter(
            choose::quantized_models(listed)
                .into_iter()
                .filter_map(|(tag, shards)| Some((describe(&shards).ok()?, tag, shards))),
        );
        models.sort_by_key(|(files, ..)| {
            files.iter().fold(0, |sum, file| file.bytes.saturating_add(sum))
        });
        let rooms = RefCell::new(vec![None; models.len()]);
        let room = |index: usize| {
            let (files, _, shards) = &models[index];
            let check = || -> Result<Room> {
                let mut headers = Vec::new();
                for file in files {
                    headers.push((
                        file,
                        preview::read_header(&file.name, self.client.stream(file, 0))?,
                    ));
                }
                let folder = preview::with_headers(self.snapshot, &[], &headers)?;
                (self.check)(&ModelFiles::Gguf(shards.clone()).path_in(folder.path())?)
            };
            *rooms.borrow_mut()[index].get_or_insert_with(|| check().ok())
        };
        let indices = Vec::from_iter(0..models.len());
        let best =
            indices.partition_point(|&index| room(index) == Some(Room::Ample)).saturating_sub(1);
        let (_, tag, shards) = models.get(best).filter(|_| room(best).is_some())?;
        let repository = self.client.repository;
        Some(match tag {
            Some(tag) => format!("-hf {repository}:{tag}"),
            None => format!("-hf {repository} -hff {}", shards[0]),
        })
    }
}
