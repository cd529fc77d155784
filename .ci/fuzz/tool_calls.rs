#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| xingserve::fuzzing::tool_calls(bytes));
