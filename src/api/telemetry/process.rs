//! The process's own metrics, under the names that Prometheus's client libraries give them.

use prometheus_client::{
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Leaves out what the system does not tell. Returns when the process started, in seconds since 1970.
pub fn register(registry: &mut Registry) -> Option<u64> {
    registry
        .sub_registry_with_label(("version".into(), env!("CARGO_PKG_VERSION").into()))
        .register("xingserve_build_info", "The server's version", ConstGauge::new(1));

    let (mut system, id) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory().with_cpu();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
    let process = system.process(id)?;
    let gauges = [
        ("process_resident_memory_bytes", "Resident memory", process.memory()),
        ("process_virtual_memory_bytes", "Address space in use", process.virtual_memory()),
        ("process_start_time_seconds", "The start, in seconds since 1970", process.start_time()),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value as f64));
    }
    let seconds = ConstCounter::new(process.accumulated_cpu_time() as f64 / 1e3);
    registry.register("process_cpu_seconds", "User and system CPU time", seconds);
    Some(process.start_time())
}
