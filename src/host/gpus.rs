//! Readings of the GPUs that the run can use on this host, where NVIDIA's driver is installed.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{env, thread};

use crossbeam_channel::{Receiver, Sender, unbounded};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;

use super::visible_gpus::{self, Installed, Visible};
use crate::protocol::{Event, Gpu};

const INTERVAL: Duration = Duration::from_secs(1);
const UNKNOWN_ORDER: &str = "no GPU readings: this host has several models of GPU, so the numbers in \
    CUDA_VISIBLE_DEVICES may not be NVML's; use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID";

/// A rank, and its own `CUDA_VISIBLE_DEVICES`.
pub type RankVariable = (u32, Option<String>);

/// Reads the GPUs on a thread until `send` returns false. This process's `CUDA_VISIBLE_DEVICES`
/// applies until ranks send theirs.
pub fn watch(send: impl Fn(Event) -> bool + Send + 'static) -> Sender<RankVariable> {
    let (sender, variables) = unbounded();
    thread::spawn(move || {
        // Containers often have the library only under its versioned name.
        let versioned = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init();
        if let Ok(nvml) = versioned.or_else(|_| Nvml::init()) {
            report(&nvml, &variables, send);
        }
    });
    sender
}

fn report(nvml: &Nvml, variables: &Receiver<RankVariable>, send: impl Fn(Event) -> bool) {
    let count = nvml.device_count().unwrap_or(0);
    let installed: Vec<_> = (0..count).map(|i| describe(nvml, i).unwrap_or_default()).collect();
    let bus_order = env::var_os("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    let own = env::var("CUDA_VISIBLE_DEVICES").ok();
    let (mut of_ranks, mut shown, mut complained) = (BTreeMap::new(), false, false);
    loop {
        of_ranks.extend(variables.try_iter());
        let mut visible = Vec::new();
        for variable in of_ranks.values().chain(of_ranks.is_empty().then_some(&own)) {
            let selected = visible_gpus::select(&installed, variable.as_deref(), bus_order);
            if selected.is_none() && !std::mem::replace(&mut complained, true) {
                send(Event::Log(UNKNOWN_ORDER.into()));
            }
            for gpu in selected.unwrap_or_default() {
                if !visible.contains(&gpu) {
                    visible.push(gpu);
                }
            }
        }
        let gpus: Vec<_> = visible.into_iter().filter_map(|gpu| read(nvml, gpu)).collect();
        // One empty reading takes the earlier ones off the screen.
        let due = std::mem::replace(&mut shown, !gpus.is_empty()) || shown;
        if due && !send(Event::Gpus(gpus)) {
            return;
        }
        thread::sleep(INTERVAL);
    }
}

fn describe(nvml: &Nvml, index: u32) -> Option<Installed> {
    let device = nvml.device_by_index(index).ok()?;
    let instance = |place| Some((place, device.mig_device_by_index(place).ok()?.uuid().ok()?));
    Some(Installed {
        name: device.name().unwrap_or_default(),
        uuid: device.uuid().unwrap_or_default(),
        instances: (0..device.mig_device_count().unwrap_or(0)).filter_map(instance).collect(),
    })
}

/// A MIG instance has its own name and memory. Power and temperature are those of its whole GPU.
fn read(nvml: &Nvml, Visible { gpu: index, instance }: Visible) -> Option<Gpu> {
    let whole = nvml.device_by_index(index).ok()?;
    let instance = instance.map(|place| whole.mig_device_by_index(place)).transpose().ok()?;
    let own = instance.as_ref().unwrap_or(&whole);
    let memory = own.memory_info().ok();
    Some(Gpu {
        index,
        name: own.name().unwrap_or_else(|_| format!("GPU {index}")),
        utilisation_percent: own.utilization_rates().ok().map(|rates| rates.gpu),
        memory_used: memory.as_ref().map(|memory| memory.used),
        memory_total: memory.as_ref().map(|memory| memory.total),
        power_mw: whole.power_usage().ok(),
        temperature_c: whole.temperature(TemperatureSensor::Gpu).ok(),
    })
}
