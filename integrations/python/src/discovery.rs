//! `hetmem.discover`.

use std::path::PathBuf;

use memory_telemetry::MemoryResource;
use pyo3::prelude::*;
use pythonize::pythonize;

use crate::errors::OrRaise;
use crate::record::record;

record! {
    /// One kind of memory. `id` is the name of its backend, and an unknown figure is None.
    Resource {
        id: String,
        name: String,
        kind: String,
        total_bytes: Option<u64>,
        available_bytes: Option<u64>,
        capacity_source: String,
        pci_bus_id: Option<String>,
        uuid: Option<String>,
    }
}

record! {
    /// A probe that gave no answer, as that of a GPU driver which is not installed.
    ProbeFailure from memory_telemetry::ProbeFailure {
        probe: String,
        reason: String,
    }
}

record! {
    /// All the memory of a machine, and the reason for whatever could not be probed.
    Inventory {
        resources: Vec<Resource>,
        failures: Vec<ProbeFailure>,
    }
}

fn resource(py: Python<'_>, found: &MemoryResource) -> PyResult<Resource> {
    let identity = found.device_identity.as_ref();
    Ok(Resource {
        id: found.id.clone(),
        name: found.name.clone(),
        kind: pythonize(py, &found.kind)?.extract()?,
        total_bytes: found.total_bytes,
        available_bytes: found.available_bytes,
        capacity_source: pythonize(py, &found.capacity_source)?.extract()?,
        pci_bus_id: identity.map(|it| it.pci_bus_id.clone()),
        uuid: identity.and_then(|it| it.uuid.clone()),
    })
}

/// Finds the host's memory, its NUMA nodes, the GPUs, and the disk that holds `dir`, which is the
/// temporary folder by default.
#[pyfunction]
#[pyo3(signature = (*, dir=None))]
pub(crate) fn discover(py: Python<'_>, dir: Option<PathBuf>) -> PyResult<Inventory> {
    let found = py.detach(|| {
        let inventory = memory_telemetry::Inventory::discover();
        dir.into_iter()
            .try_fold(inventory, |it, dir| it.with_disk(dir))
    });
    let found = found.or_raise()?;
    let resources = found.resources().iter().map(|it| resource(py, it));
    Ok(Inventory {
        resources: resources.collect::<PyResult<_>>()?,
        failures: found.failures().iter().cloned().map(Into::into).collect(),
    })
}
