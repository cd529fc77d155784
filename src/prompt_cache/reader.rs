//! The thread that serves lookups. It reads one entry for each in turn, and only so far ahead of
//! the caller that the unread payloads stay within a budget.

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
    thread,
    time::SystemTime,
};

use super::{
    counters::Counters,
    digest::{Digest, ring_key},
    entry,
    folder::{AGE_PER_PAGE, Folder},
};

/// Over all lookups, and besides the one entry that each may always have waiting.
const MOST_UNREAD_BYTES: usize = 256 << 20;

pub struct Lookup {
    /// The keys of all of a prompt's pages, in order.
    pub pages: Vec<Digest>,
    /// The pages before this one are marked as used, but not read.
    pub first_wanted: usize,
    pub page_bytes: usize,
    /// 0 if the model has no rings.
    pub ring_bytes: usize,
}

/// `Stored` comes first, and then the pages from `first_wanted` on. With rings, the pages stop at the
/// last one that has a ring, and that ring follows them; if no wanted page has one, nothing is read.
/// A missing or damaged entry ends the messages early.
#[derive(Debug, PartialEq)]
pub enum Message {
    /// How many of the prompt's leading pages have a file. The files have not been read yet.
    Stored {
        pages: usize,
    },
    Page(Vec<u8>),
    Ring(Vec<u8>),
}

#[derive(Debug, PartialEq)]
pub enum Next {
    Ready(Message),
    Pending,
    Ended,
}

/// The results of a lookup. Dropping it cancels the reading, but the pages are still marked as used.
pub struct Found {
    id: u64,
    messages: Receiver<Message>,
    events: Sender<Event>,
    counters: Arc<Counters>,
}

impl Found {
    pub fn try_next(&mut self) -> Next {
        let message = match self.messages.try_recv() {
            Ok(message) => message,
            Err(TryRecvError::Empty) => return Next::Pending,
            Err(TryRecvError::Disconnected) => return Next::Ended,
        };
        if let Message::Page(payload) | Message::Ring(payload) = &message {
            self.counters.hits.fetch_add(1, Relaxed);
            _ = self.events.send(Event::Taken { id: self.id, bytes: payload.len() });
        }
        Next::Ready(message)
    }
}

impl Drop for Found {
    fn drop(&mut self) {
        _ = self.events.send(Event::Dropped { id: self.id });
    }
}

enum Event {
    Asked { id: u64, lookup: Lookup, messages: Sender<Message> },
    Taken { id: u64, bytes: usize },
    Dropped { id: u64 },
    Stop,
}

pub struct Reader {
    events: Sender<Event>,
    next_id: AtomicU64,
    counters: Arc<Counters>,
}

impl Reader {
    pub fn start(folder: Folder, counters: Arc<Counters>) -> io::Result<Self> {
        let (events, inbox) = mpsc::channel();
        let turns = Turns { folder, counters: Arc::clone(&counters), readings: VecDeque::new() };
        thread::Builder::new().name("cache-reader".to_owned()).spawn(move || turns.run(&inbox))?;
        Ok(Self { events, next_id: AtomicU64::new(0), counters })
    }

    pub fn look_up(&self, lookup: Lookup) -> Found {
        let (id, (sender, messages)) = (self.next_id.fetch_add(1, Relaxed), mpsc::channel());
        _ = self.events.send(Event::Asked { id, lookup, messages: sender });
        Found { id, messages, events: self.events.clone(), counters: Arc::clone(&self.counters) }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        _ = self.events.send(Event::Stop);
    }
}

struct Wanted {
    key: Digest,
    bytes: usize,
    message: fn(Vec<u8>) -> Message,
}

/// A lookup whose `Found` still exists.
struct Reading {
    id: u64,
    wanted: VecDeque<Wanted>,
    /// `None` once the last message has been sent.
    messages: Option<Sender<Message>>,
    unread_bytes: usize,
}

/// The reading thread's state.
struct Turns {
    folder: Folder,
    counters: Arc<Counters>,
    /// The one that has waited longest for its turn comes first.
    readings: VecDeque<Reading>,
}

impl Turns {
    fn run(mut self, inbox: &Receiver<Event>) {
        loop {
            let event = match inbox.try_recv() {
                Ok(event) => event,
                Err(_) if self.read_one() => continue,
                Err(_) => inbox.recv().unwrap_or(Event::Stop),
            };
            match event {
                Event::Asked { id, lookup, messages } => self.begin(id, &lookup, messages),
                Event::Taken { id, bytes } => {
                    if let Some(reading) = self.readings.iter_mut().find(|other| other.id == id) {
                        reading.unread_bytes -= bytes;
                    }
                }
                Event::Dropped { id } => self.readings.retain(|reading| reading.id != id),
                Event::Stop => return,
            }
        }
    }

    fn begin(&mut self, id: u64, lookup: &Lookup, messages: Sender<Message>) {
        let &Lookup { ref pages, first_wanted, page_bytes, ring_bytes } = lookup;
        let (folder, now) = (&self.folder, SystemTime::now());
        let time_at = |depth: usize| now - AGE_PER_PAGE * depth as u32;
        let mut stored = 0;
        for &page in pages.iter().take_while(|&&page| folder.has(page, page_bytes)) {
            folder.mark_used(page, time_at(stored));
            stored += 1;
        }
        let (mut usable, mut ring) = (stored, None);
        if ring_bytes > 0 {
            let last = pages[..stored].iter().rposition(|&p| folder.has(ring_key(p), ring_bytes));
            (usable, ring) = last.map_or((0, None), |last| (last + 1, Some(ring_key(pages[last]))));
        }
        if let Some(ring) = ring {
            folder.mark_used(ring, time_at(usable));
        }
        _ = messages.send(Message::Stored { pages: stored });

        if first_wanted < usable {
            let page = |&key| Wanted { key, bytes: page_bytes, message: Message::Page };
            let ring = ring.map(|key| Wanted { key, bytes: ring_bytes, message: Message::Ring });
            let wanted = pages[first_wanted..usable].iter().map(page).chain(ring).collect();
            let messages = Some(messages);
            self.readings.push_back(Reading { id, wanted, messages, unread_bytes: 0 });
        }
    }

    /// Reads an entry for the first lookup that may have one, and says whether there was any.
    fn read_one(&mut self) -> bool {
        let unread_bytes = self.readings.iter().map(|reading| reading.unread_bytes).sum();
        let turn = self.readings.iter().position(|reading| reading.may_read(unread_bytes));
        let Some(mut reading) = turn.and_then(|turn| self.readings.remove(turn)) else {
            return false;
        };
        reading.read_next(&self.folder, &self.counters);
        self.readings.push_back(reading);
        true
    }
}

impl Reading {
    /// A lookup may hold no more than it leaves free. So one that nobody reads takes at most half of
    /// what is left of the budget, and the others go on.
    fn may_read(&self, all_unread_bytes: usize) -> bool {
        let free_bytes = MOST_UNREAD_BYTES.saturating_sub(all_unread_bytes);
        let fits = |next: &Wanted| self.unread_bytes + next.bytes <= free_bytes;
        self.wanted.front().is_some_and(|next| self.unread_bytes == 0 || fits(next))
    }

    fn read_next(&mut self, folder: &Folder, counters: &Counters) {
        let read = |next: Wanted| Some((folder.read(next.key, next.bytes)?, next.message));
        match self.wanted.pop_front().and_then(read).zip(self.messages.as_ref()) {
            Some(((payload, message), messages)) => {
                counters.read_bytes.fetch_add(entry::file_bytes(payload.len()), Relaxed);
                self.unread_bytes += payload.len();
                _ = messages.send(message(payload));
            }
            None => self.wanted.clear(),
        }
        if self.wanted.is_empty() {
            self.messages = None;
        }
    }
}
