//! Prints a line for each GPU, or why a vendor has none.

use std::process::ExitCode;

use gpu_suite::Vendor;
use memory_core::ErrorKind;

fn main() -> ExitCode {
    let mut status = ExitCode::SUCCESS;
    for vendor in Vendor::ALL {
        match vendor.devices() {
            Ok(devices) => devices.iter().for_each(|device| {
                println!(
                    "{vendor}:{} {}, {} MiB",
                    device.ordinal,
                    device.name,
                    device.total_bytes >> 20
                );
            }),
            Err(why) if why.kind() == ErrorKind::Unavailable => {
                println!("{vendor} is unavailable: {why}")
            }
            Err(why) => {
                eprintln!("error: {why}");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}
