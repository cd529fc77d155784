#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = xingserve::fuzzing::sentencepiece(bytes));
