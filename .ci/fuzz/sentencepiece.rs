#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(xingserve::fuzzing::sentencepiece(bytes)));
