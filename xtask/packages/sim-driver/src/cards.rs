//! The cards in the machine, and which of them a process may see.

use std::env;

use crate::pose::POSE;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
}

/// A whole card, or one MIG instance of it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Card {
    pub(crate) vendor: Vendor,
    /// Position in PCI order, which is NVML's order.
    pub(crate) index: u8,
    pub(crate) instance: Option<u8>,
}

impl Card {
    pub(crate) fn all(vendor: Vendor) -> impl Iterator<Item = Card> {
        let count = match vendor {
            Vendor::Nvidia => POSE.nvidia,
            Vendor::Amd => POSE.amd,
        };
        (0..count).map(move |index| Card {
            vendor,
            index,
            instance: None,
        })
    }

    pub(crate) fn instances(self) -> impl Iterator<Item = Card> {
        let is_cut = self.vendor == Vendor::Nvidia && self.index == 0 && self.instance.is_none();
        (0..if is_cut { POSE.mig } else { 0 }).map(move |n| Card {
            instance: Some(n),
            ..self
        })
    }

    pub(crate) fn with_instances(self) -> impl Iterator<Item = Card> {
        [self].into_iter().chain(self.instances())
    }

    pub(crate) fn whole(self) -> Card {
        Card {
            instance: None,
            ..self
        }
    }

    /// The devices of a process, by ordinal. The list ends at the first entry that names nothing.
    pub(crate) fn visible(vendor: Vendor) -> Vec<Card> {
        let variable = match vendor {
            Vendor::Nvidia => "CUDA_VISIBLE_DEVICES",
            Vendor::Amd => "HIP_VISIBLE_DEVICES",
        };
        let named: Vec<Card> = match env::var(variable) {
            Ok(list) => list
                .split(',')
                .map_while(|entry| Card::named(vendor, entry.trim()))
                .collect(),
            Err(_) => Card::all(vendor).collect(),
        };
        named
            .into_iter()
            .map(|card| card.instances().next().unwrap_or(card))
            .collect()
    }

    fn named(vendor: Vendor, entry: &str) -> Option<Card> {
        if let Ok(index) = entry.parse() {
            return Card::all(vendor).nth(index);
        }
        let mut matches = Card::all(vendor)
            .flat_map(Card::with_instances)
            .filter(|card| entry.len() > 4 && card.uuid_text().starts_with(entry));
        matches.next().filter(|_| matches.next().is_none())
    }

    pub(crate) fn capacity(self) -> usize {
        let whole = POSE.capacities[usize::from(self.index) % POSE.capacities.len()];
        whole / self.instance.map_or(1, |_| usize::from(POSE.mig))
    }

    pub(crate) fn name(self) -> String {
        let vendor = match self.vendor {
            Vendor::Nvidia => "NVIDIA",
            Vendor::Amd => "AMD",
        };
        let instance = self
            .instance
            .map(|n| format!(" MIG {n}"))
            .unwrap_or_default();
        format!("Simulated {vendor} GPU {}{instance}", self.index)
    }

    /// Has a letter in hexadecimal, so that a comparison which minds the case is caught.
    pub(crate) fn pci_bus(self) -> u8 {
        self.index.wrapping_add(if self.vendor == Vendor::Nvidia {
            0x1a
        } else {
            0xc1
        })
    }

    pub(crate) fn pci_address(self) -> String {
        match self.vendor {
            Vendor::Nvidia => format!("0000:{:02X}:00.0", self.pci_bus()),
            Vendor::Amd => format!("0000:{:02x}:00.0", self.pci_bus()),
        }
    }

    pub(crate) fn uuid(self) -> [u8; 16] {
        let mut bytes = [0x5e; 16];
        bytes[0] = self.pci_bus();
        bytes[1] = self.instance.map_or(0, |n| n + 1);
        if self.vendor == Vendor::Amd {
            // HIP's sixteen bytes are hexadecimal digits in ASCII.
            bytes.copy_from_slice(format!("{:02x}5e5e5e5e5e5e5e", self.pci_bus()).as_bytes());
        }
        bytes
    }

    pub(crate) fn uuid_text(self) -> String {
        let mut text = String::from(if self.instance.is_some() {
            "MIG"
        } else {
            "GPU"
        });
        for (at, byte) in self.uuid().into_iter().enumerate() {
            let dash = if matches!(at, 0 | 4 | 6 | 8 | 10) {
                "-"
            } else {
                ""
            };
            text += &format!("{dash}{byte:02x}");
        }
        text
    }
}
