//! Readings of this host's GPUs, where NVIDIA's driver is installed.

use std::thread;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;

use super::Inbound;
use crate::protocol::{Event, Gpu};
use crate::session::launcher::Link;

const INTERVAL: Duration = Duration::from_secs(1);

pub fn watch(link: Link) {
    thread::spawn(move || {
        // Containers often have only the name with the version.
        let versioned = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init();
        let Ok(nvml) = versioned.or_else(|_| Nvml::init()) else { return };
        loop {
            let count = nvml.device_count().unwrap_or(0);
            let gpus: Vec<_> = (0..count).filter_map(|index| read(&nvml, index)).collect();
            if gpus.is_empty()
                || !link.send(Inbound::Event { rank: None, event: Event::Gpus(gpus) })
            {
                return;
            }
            thread::sleep(INTERVAL);
        }
    });
}

fn read(nvml: &Nvml, index: u32) -> Option<Gpu> {
    let device = nvml.device_by_index(index).ok()?;
    let memory = device.memory_info().ok();
    Some(Gpu {
        index,
        name: device.name().unwrap_or_else(|_| format!("GPU {index}")),
        utilisation_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
        memory_used: memory.as_ref().map(|memory| memory.used),
        memory_total: memory.as_ref().map(|memory| memory.total),
        power_mw: device.power_usage().ok(),
        temperature_c: device.temperature(TemperatureSensor::Gpu).ok(),
    })
}
