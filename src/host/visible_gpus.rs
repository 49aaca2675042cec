//! Which of a host's GPUs `CUDA_VISIBLE_DEVICES` selects. NVML itself ignores that variable.

/// A GPU as NVML lists it, which is in the order of the PCI bus.
#[derive(Clone, Default)]
pub struct Installed {
    pub name: String,
    pub uuid: String,
    /// The index and the UUID of each MIG instance.
    pub instances: Vec<(u32, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Visible {
    pub gpu: u32,
    pub instance: Option<u32>,
}

/// The selected GPUs in CUDA's order. `None` if the variable has numbers that only CUDA can
/// resolve: unless told to go by the bus, CUDA puts the fastest model first.
pub fn select(
    installed: &[Installed],
    variable: Option<&str>,
    bus_order: bool,
) -> Option<Vec<Visible>> {
    let Some(variable) = variable else {
        return Some((0..).zip(installed).map(|(index, gpu)| whole(index, gpu)).collect());
    };
    let numbers_agree = bus_order || installed.iter().all(|gpu| gpu.name == installed[0].name);
    let mut visible = Vec::new();
    for entry in variable.split(',').map(str::trim) {
        let found = match entry.parse::<u32>() {
            Ok(_) if !numbers_agree => return None,
            Ok(index) => installed.get(index as usize).map(|gpu| whole(index, gpu)),
            Err(_) => by_uuid(installed, entry),
        };
        match found {
            // CUDA sees nothing if a device is named twice, and nothing after an invalid entry.
            Some(found) if visible.contains(&found) => return Some(Vec::new()),
            Some(found) => visible.push(found),
            None => break,
        }
    }
    Some(visible)
}

/// A GPU that is selected as a whole. If it is split by MIG, CUDA uses its first instance.
fn whole(index: u32, gpu: &Installed) -> Visible {
    Visible { gpu: index, instance: gpu.instances.first().map(|instance| instance.0) }
}

/// Finds a device by the start of its UUID, which must be unambiguous.
fn by_uuid(installed: &[Installed], start: &str) -> Option<Visible> {
    let mut matches = Vec::new();
    for (index, gpu) in (0..).zip(installed).filter(|_| start.len() > "GPU-".len()) {
        matches.extend(gpu.uuid.starts_with(start).then(|| whole(index, gpu)));
        let instances = gpu.instances.iter().filter(|(_, uuid)| uuid.starts_with(start));
        matches.extend(instances.map(|&(place, _)| Visible { gpu: index, instance: Some(place) }));
    }
    matches.pop().filter(|_| matches.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last of the four is split into two instances.
    fn host() -> Vec<Installed> {
        let gpu = |uuid: &str| Installed { uuid: uuid.into(), ..Installed::default() };
        let mut host = Vec::from(["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"].map(gpu));
        host[3].instances = vec![(1, "MIG-dd55".into()), (4, "MIG-ee66".into())];
        host
    }

    #[test]
    fn the_variable_is_read_as_cuda_reads_it() {
        for (variable, expected) in [
            (None, &[(0, None), (1, None), (2, None), (3, Some(1))][..]),
            (Some("2, 0"), &[(2, None), (0, None)]),
            (Some(""), &[]),
            (Some("-1"), &[]),
            (Some("NoDevFiles"), &[]),
            (Some("1,9,0"), &[(1, None)]),
            (Some("1,1"), &[]),
            (Some("GPU-bb33,GPU-aa2"), &[(2, None), (1, None)]),
            (Some("GPU-aa"), &[]),
            (Some("MIG-ee66"), &[(3, Some(4))]),
            (Some("3"), &[(3, Some(1))]),
        ] {
            let visible = select(&host(), variable, false).unwrap();
            let visible: Vec<_> = visible.iter().map(|it| (it.gpu, it.instance)).collect();
            assert_eq!(visible, expected, "{variable:?}");
        }
    }

    #[test]
    fn numbers_on_a_host_with_several_models_need_the_order_of_the_bus() {
        let mut host = host();
        host[1].name = "a faster model".into();
        let second = Some(vec![Visible { gpu: 1, instance: None }]);
        assert_eq!(select(&host, Some("1"), false), None);
        assert_eq!(select(&host, Some("1"), true), second);
        assert_eq!(select(&host, Some("GPU-aa22"), false), second);
    }
}
