//! Proof that each submission ran. On Metal, wgpu reports work that the watchdog killed as finished.

use pewter_graph::Result;
use wgpu::BufferUsages;

use crate::device::Device;

/// Submissions that may be under way. Metal's queue holds 4096 command buffers, and each takes several.
const SLOTS: usize = 256;

/// A submission ends by writing its slot of the log, with the one of two marks that is not there yet.
pub struct Receipts {
    /// The words 0, 1, 2 and then zeros, which also do as the step data of kernels that have no step.
    pub marks: wgpu::Buffer,
    log: wgpu::Buffer,
    expected: [u32; SLOTS],
    issued: usize,
}

impl Receipts {
    pub fn new(device: &Device) -> Result<Self> {
        let marks = device.storage("receipts", 64)?;
        crate::upload::upload(device, 12, &mut Default::default(), |ring| {
            ring.write(&marks, 0, bytemuck::cast_slice(&[0u32, 1, 2]))
        })?;
        let log = device.buffer("receipts", 4 * SLOTS, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        Ok(Self { marks, log, expected: [0; SLOTS], issued: 0 })
    }

    pub fn is_full(&self) -> bool {
        self.issued == SLOTS
    }

    pub fn issue(&mut self, encoder: &mut wgpu::CommandEncoder) {
        let mark = &mut self.expected[self.issued];
        *mark = *mark % 2 + 1;
        encoder.copy_buffer_to_buffer(
            &self.marks,
            4 * u64::from(*mark),
            &self.log,
            4 * self.issued as u64,
            4,
        );
        self.issued += 1;
    }

    /// Waits until the device is idle, and fails unless every submission ran.
    pub fn collect(&mut self, device: &Device) -> Result<()> {
        let issued = std::mem::take(&mut self.issued);
        if issued == 0 {
            return device.wait_for(None);
        }
        // A failure shows when the range is asked for.
        self.log.map_async(wgpu::MapMode::Read, .., drop);
        device.wait_for(None)?;
        let log =
            self.log.get_mapped_range(..).map_err(|error| device.reporter.failed("running ops", error))?;
        let ran = log[..4 * issued] == *bytemuck::cast_slice::<u32, u8>(&self.expected[..issued]);
        drop(log);
        self.log.unmap();
        let dropped =
            || device.reporter.lost("running ops", "the work was dropped, perhaps by the system's watchdog");
        ran.then_some(()).ok_or_else(dropped)
    }
}
