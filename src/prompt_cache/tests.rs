use std::{
    fs::{self, File},
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant, SystemTime},
};

use tempfile::TempDir;

use super::{Message::*, *};

const MODEL: Digest = Digest([7; 32]);
const PAGE_BYTES: usize = 952;
const RING_BYTES: usize = 1952;
/// A page's file, with its header.
const FILE_BYTES: u64 = 1000;
const HOUR: Duration = Duration::from_secs(3600);

struct Shelf(TempDir);

impl Shelf {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("cache")
    }

    fn open(&self, most_pages: u64) -> DiskCache {
        DiskCache::open(&self.path(), most_pages * FILE_BYTES, MODEL).unwrap()
    }

    fn file(&self, key: Digest) -> PathBuf {
        self.path().join(format!("{}.xingserve", MODEL.chain(&key.0)))
    }

    fn bytes(&self) -> u64 {
        fs::read_dir(self.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
    }

    /// How many of the pages are on disk. They must be the leading ones.
    fn kept(&self, pages: &[Digest]) -> usize {
        let kept = pages.iter().take_while(|&&page| self.file(page).exists()).count();
        assert!(pages[kept..].iter().all(|&page| !self.file(page).exists()));
        kept
    }

    /// Moves all times of use into the past, so that no test depends on how fast it runs.
    fn let_an_hour_pass(&self) {
        for file in fs::read_dir(self.path()).unwrap().map(Result::unwrap) {
            set_time(&file.path(), file.metadata().unwrap().modified().unwrap() - HOUR);
        }
    }
}

fn set_time(path: &Path, time: SystemTime) {
    File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

fn prompt(name: &str, pages: usize) -> Vec<Digest> {
    let first = Digest([0; 32]).chain(name.as_bytes());
    std::iter::successors(Some(first), |page| Some(page.chain(b"more"))).take(pages).collect()
}

fn payload(key: Digest, bytes: usize) -> Vec<u8> {
    key.0.repeat(bytes.div_ceil(32))[..bytes].to_vec()
}

fn save_sized(cache: &DiskCache, pages: &[Digest], page_bytes: usize) {
    for (index, &page) in pages.iter().enumerate() {
        cache.save(page, pages[..index].last().copied(), payload(page, page_bytes));
    }
    cache.writer.drain(HOUR);
}

fn save(cache: &DiskCache, pages: &[Digest]) {
    save_sized(cache, pages, PAGE_BYTES);
}

fn save_ring(cache: &DiskCache, page: Digest) {
    cache.save(ring_key(page), Some(page), payload(ring_key(page), RING_BYTES));
    cache.writer.drain(HOUR);
}

fn lookup(pages: &[Digest], first_wanted: usize) -> Lookup {
    Lookup { pages: pages.to_vec(), first_wanted, page_bytes: PAGE_BYTES, ring_bytes: 0 }
}

fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Some(result) => return result,
            None => thread::sleep(Duration::from_micros(100)),
        }
        assert!(began.elapsed() < Duration::from_secs(120), "gave up waiting");
    }
}

fn messages(mut found: Found) -> impl Iterator<Item = Message> {
    std::iter::from_fn(move || {
        wait_for(|| match found.try_next() {
            Next::Ready(message) => Some(Some(message)),
            Next::Pending => None,
            Next::Ended => Some(None),
        })
    })
}

fn restore(cache: &DiskCache, lookup: Lookup) -> Vec<Message> {
    messages(cache.look_up(lookup)).collect()
}

fn expected(stored: usize, read: &[Digest]) -> Vec<Message> {
    let pages = read.iter().map(|&page| Page(payload(page, PAGE_BYTES)));
    [Stored { pages: stored }].into_iter().chain(pages).collect()
}

fn count(counter: &AtomicU64) -> u64 {
    counter.load(Relaxed)
}

#[test]
fn a_chained_digest_is_the_sha_256_of_both_parts() {
    // From `head -c 64 /dev/zero | sha256sum`.
    let hex = "f5a5fd42d16a20302798ef6ed309979b43003d2320d9f0e8ea9831a92759fb4b";
    assert_eq!(Digest([0; 32]).chain(&[0; 32]).to_string(), hex);
}

#[test]
fn pages_outlive_their_server_and_come_back_from_the_first_wanted_one() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 6));
    save(&shelf.open(99), &pages[..5]);
    let cache = shelf.open(99);
    assert_eq!(restore(&cache, lookup(&pages, 2)), expected(5, &pages[2..5]));
    assert_eq!(restore(&cache, lookup(&pages, 5)), expected(5, &[]));
    assert_eq!(restore(&cache, lookup(&pages, 9)), expected(5, &[]));
    assert_eq!(restore(&cache, lookup(&[], 0)), expected(0, &[]));
    let counters = cache.counters();
    assert_eq!([&counters.bytes, &counters.hits, &counters.read_bytes].map(count), [5000, 3, 3000]);
}

#[test]
fn another_fingerprint_finds_nothing_and_harms_nothing() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 3));
    save(&shelf.open(99), &pages);
    let other = DiskCache::open(&shelf.path(), u64::MAX, Digest([8; 32])).unwrap();
    assert_eq!(restore(&other, lookup(&pages, 0)), expected(0, &[]));
    assert_eq!(shelf.kept(&pages), 3);
}

#[test]
fn an_entry_is_written_once_and_only_after_its_parent() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 4));
    let cache = shelf.open(99);
    save(&cache, &pages[..2]);
    cache.save(pages[3], Some(pages[2]), payload(pages[3], PAGE_BYTES));
    save(&cache, &pages[..2]);
    assert_eq!((shelf.kept(&pages), count(&cache.counters.written_bytes)), (2, 2000));
}

#[test]
fn with_rings_the_pages_stop_at_the_last_ring() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 6));
    let cache = shelf.open(99);
    let from = |first| restore(&cache, Lookup { ring_bytes: RING_BYTES, ..lookup(&pages, first) });
    let with_ring = |first, last: usize| {
        let ring = Ring(payload(ring_key(pages[last]), RING_BYTES));
        Vec::from_iter(expected(6, &pages[first..=last]).into_iter().chain([ring]))
    };
    save(&cache, &pages);
    assert_eq!(from(0), expected(6, &[]));
    save_ring(&cache, pages[1]);
    save_ring(&cache, pages[3]);
    shelf.let_an_hour_pass();
    assert_eq!(from(4), expected(6, &[]));
    let folder = Folder::new(&shelf.path(), MODEL);
    let used = |key| folder.last_used(key).unwrap();
    assert!(used(ring_key(pages[1])) < used(pages[5]));
    assert!(used(pages[5]) < used(ring_key(pages[3])) && used(ring_key(pages[3])) < used(pages[3]));
    assert_eq!(from(1), with_ring(1, 3));
    assert_eq!(from(3), with_ring(3, 3));
    fs::write(shelf.file(ring_key(pages[3])), "cut off").unwrap();
    assert_eq!(from(0), with_ring(0, 1));
}

#[test]
fn a_wrong_file_ends_the_lookup_and_is_written_again() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 4));
    let cache = shelf.open(99);
    save(&cache, &pages);
    let (path, good) = (shelf.file(pages[2]), fs::read(shelf.file(pages[2])).unwrap());
    // Every byte of the header, and both ends of the payload.
    let flipped = (0..49).chain([999]).map(|at| {
        let mut bytes = good.clone();
        bytes[at] ^= 1;
        bytes
    });
    let of_another_key = fs::read(shelf.file(pages[1])).unwrap();
    let (cut, longer) = (good[..999].to_vec(), [&good[..], &[0]].concat());
    for wrong in flipped.chain([of_another_key, cut, longer, vec![], vec![0; 1000]]) {
        fs::write(&path, &wrong).unwrap();
        let stored = if wrong.len() == good.len() { 4 } else { 2 };
        assert_eq!(restore(&cache, lookup(&pages, 0)), expected(stored, &pages[..2]));
        assert!(!path.exists());
        save(&cache, &pages);
        assert_eq!(fs::read(&path).unwrap(), good);
    }
}

#[test]
fn saving_repairs_damage_that_no_lookup_has_reached() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 4));
    let cache = shelf.open(99);
    save(&cache, &pages);
    pages.iter().for_each(|&page| fs::write(shelf.file(page), [0; 1000]).unwrap());
    save(&cache, &pages);
    assert_eq!(restore(&cache, lookup(&pages, 0)), expected(4, &pages));
}

#[test]
fn the_least_recently_used_prompt_loses_its_tail_even_across_a_restart() {
    let (shelf, [a, b, c]) = (Shelf::new(), ["a", "b", "c"].map(|name| prompt(name, 10)));
    let cache = shelf.open(20);
    for pages in [&a, &b] {
        save(&cache, pages);
        shelf.let_an_hour_pass();
    }
    // Dropping a lookup at once still marks its pages. The second lookup only waits for that.
    drop(cache.look_up(lookup(&a, 0)));
    restore(&cache, lookup(&[], 0));
    shelf.let_an_hour_pass();
    let cache = shelf.open(20);
    save(&cache, &c[..1]);
    assert_eq!([&a, &b, &c].map(|pages| shelf.kept(pages)), [10, 7, 1]);
    assert_eq!([&cache.counters.evictions, &cache.counters.bytes].map(count), [3, 18_000]);
}

#[test]
fn a_prompt_that_is_larger_than_the_limit_keeps_its_head() {
    let (shelf, old, long) = (Shelf::new(), prompt("old", 5), prompt("long", 30));
    let cache = shelf.open(10);
    save(&cache, &old);
    shelf.let_an_hour_pass();
    save(&cache, &long);
    assert_eq!((shelf.kept(&old), shelf.kept(&long)), (0, 10));
}

#[test]
fn an_entry_that_cannot_fit_evicts_nothing() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 5));
    let cache = shelf.open(10);
    save(&cache, &pages);
    shelf.let_an_hour_pass();
    save_sized(&cache, &prompt("huge", 1), 10_000);
    assert_eq!(shelf.bytes(), 5000);
}

#[test]
fn a_lower_limit_applies_at_the_start_and_a_time_in_the_future_is_no_shelter() {
    let (shelf, pages, misdated) = (Shelf::new(), prompt("a", 20), prompt("b", 1));
    save(&shelf.open(99), &pages);
    save(&shelf.open(99), &misdated);
    set_time(&shelf.file(misdated[0]), SystemTime::now() + HOUR);
    shelf.open(10);
    assert_eq!((shelf.kept(&pages), shelf.kept(&misdated)), (9, 0));
}

#[test]
fn one_server_never_exceeds_the_limit_and_two_stay_near_it() {
    for (servers, most_bytes) in [(1, 100_000), (2, 110_000)] {
        let (shelf, mut random) = (Shelf::new(), fastrand::Rng::with_seed(1));
        let caches = Vec::from_iter((0..servers).map(|_| shelf.open(100)));
        for number in 0..120 {
            let pages = prompt(&number.to_string(), random.usize(1..8));
            save(&caches[random.usize(..servers)], &pages);
            assert!(shelf.bytes() <= most_bytes);
            let restored = restore(&caches[random.usize(..servers)], lookup(&pages, 0));
            assert_eq!(restored, expected(pages.len(), &pages));
        }
        assert!(shelf.bytes() >= 80_000);
    }
}

#[test]
fn files_of_others_are_neither_counted_nor_removed() {
    let (shelf, hex) = (Shelf::new(), MODEL.to_string());
    fs::create_dir_all(shelf.path().join(format!("{hex}.xingserve"))).unwrap();
    let names = [
        hex.clone(),
        format!("{hex}.xingserve.bak"),
        format!("{hex}0.xingserve"),
        format!("{}.xingserve", "g".repeat(64)),
        format!("a{}", "é".repeat(40)),
        "notes.xingserve-part".to_owned(),
    ];
    for name in &names {
        fs::write(shelf.path().join(name), [0; 5000]).unwrap();
        set_time(&shelf.path().join(name), SystemTime::now() - HOUR);
    }
    let cache = shelf.open(2);
    assert_eq!(count(&cache.counters.bytes), 0);
    (0..5).for_each(|number| save(&cache, &prompt(&number.to_string(), 1)));
    assert!(count(&cache.counters.evictions) > 0);
    assert!(names.iter().all(|name| shelf.path().join(name).exists()));
    assert!(shelf.path().join(format!("{hex}.xingserve")).is_dir());
}

#[test]
fn a_partial_file_is_counted_until_it_is_abandoned() {
    let shelf = Shelf::new();
    DiskCache::check_folder(&shelf.path()).unwrap();
    fs::write(shelf.path().join(format!("{MODEL}.aB3xYz.xingserve-part")), [0; 500]).unwrap();
    assert_eq!((count(&shelf.open(9).counters.bytes), shelf.bytes()), (500, 500));
    shelf.let_an_hour_pass();
    assert_eq!((count(&shelf.open(9).counters.bytes), shelf.bytes()), (0, 0));
}

#[test]
fn failed_writes_are_counted_and_a_deleted_folder_comes_back() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 3));
    let cache = shelf.open(99);
    save(&cache, &pages);
    fs::remove_dir_all(shelf.path()).unwrap();
    fs::write(shelf.path(), "a file is in the way").unwrap();
    save(&cache, &pages);
    assert_eq!(restore(&cache, lookup(&pages, 0)), expected(0, &[]));
    assert_eq!(count(&cache.counters.write_errors), 3);
    assert!(DiskCache::open(&shelf.path(), 9, MODEL).is_err());
    fs::remove_file(shelf.path()).unwrap();
    save(&cache, &pages[..2]);
    assert_eq!((shelf.kept(&pages), count(&cache.counters.bytes)), (2, 2000));
}

#[cfg(unix)]
#[test]
fn only_the_owner_can_read_the_files() {
    use std::os::unix::fs::PermissionsExt;
    let (shelf, pages) = (Shelf::new(), prompt("a", 1));
    save(&shelf.open(9), &pages);
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([shelf.path(), shelf.file(pages[0])].map(mode), [0o700, 0o600]);
}

#[test]
fn unread_lookups_stay_within_the_budget_and_block_no_other() {
    const BYTES: usize = 4 << 20;
    let (shelf, page) = (Shelf::new(), prompt("a", 1));
    let cache = shelf.open(9999);
    save_sized(&cache, &page, BYTES);
    let look_up =
        |pages| cache.look_up(Lookup { page_bytes: BYTES, ..lookup(&vec![page[0]; pages], 0) });
    let pages_read = || count(&cache.counters.read_bytes) / BYTES as u64;
    let unread = [look_up(999), look_up(999), look_up(999)];
    // Lookups take turns, so by the end of this one the others have read all that they may.
    assert_eq!(messages(look_up(40)).count(), 1 + 40);
    assert!(pages_read() - 40 <= 64);

    let [resumed, cancelled @ ..] = unread;
    drop(cancelled);
    assert_eq!(messages(resumed).take(1 + 40).count(), 1 + 40);
    assert!(pages_read() <= 40 + 64 + 40 + 32);
}

#[test]
fn dropping_the_cache_ends_its_lookups_and_lets_the_queue_drain() {
    let (shelf, pages) = (Shelf::new(), prompt("a", 1));
    let cache = shelf.open(9);
    cache.save(pages[0], None, payload(pages[0], PAGE_BYTES));
    let found = cache.look_up(lookup(&prompt("b", 1), 0));
    assert!(cache.has_room());
    drop(cache);
    assert_eq!(Vec::from_iter(messages(found)), expected(0, &[]));
    assert_eq!(wait_for(|| fs::metadata(shelf.file(pages[0])).ok()).len(), FILE_BYTES);
}
