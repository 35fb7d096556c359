//! The time that each of a step's kernels takes.

use std::time::{Duration, Instant};

use pewter_graph::{KernelTime, Result, Step};
use wgpu::BufferUsages;

use super::GpuProgram;
use super::program::Launch;
use super::queue::Command;

impl GpuProgram {
    pub(super) fn time_kernels(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        let launches = self.prepare(step)?;
        self.write_step(step)?;
        let fits = launches.len() < wgpu::QUERY_SET_MAX_QUERIES as usize;
        let times = match fits && !launches.is_empty() && self.queue.device.has_timestamps() {
            true => self.time_on_device(&launches)?,
            false => self.time_on_host(&launches)?,
        };
        let labels = launches.iter().map(|&(index, _)| self.plan.dispatches[index].label.clone());
        Ok(KernelTime::summarize(labels.zip(times)))
    }

    fn time_on_device(&mut self, launches: &[Launch]) -> Result<Vec<Duration>> {
        let (device, count) = (self.queue.device.clone(), launches.len() as u32 + 1);
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
        let queries =
            device.reporter.guarded("profiling", || Ok(device.raw.create_query_set(&descriptor)))?;
        let bytes = 8 * count as usize;
        let resolved =
            device.buffer("timestamps", bytes, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        self.launch(launches, Some(&queries))?;
        self.queue.push(Command::Resolve(queries, count, resolved.clone()));
        let ticket = self.queue.fetch(&[(&resolved, 0..bytes)])?;
        let ticks = self.queue.finish(ticket, bytemuck::pod_collect_to_vec::<u8, u64>)?.concat();
        let nanoseconds = f64::from(device.queue.get_timestamp_period());
        let elapsed = |pair: &[u64]| {
            Duration::from_nanos((pair[1].saturating_sub(pair[0]) as f64 * nanoseconds) as u64)
        };
        Ok(ticks.windows(2).map(elapsed).collect())
    }

    /// A submission and a wait take far longer than most kernels. So all launches of a kernel are timed together, out
    /// of the step's order, and the time of an empty pass is taken off.
    fn time_on_host(&mut self, launches: &[Launch]) -> Result<Vec<Duration>> {
        let mut kernels: Vec<Vec<usize>> = Vec::new();
        let label = |at: usize| &self.plan.dispatches[launches[at].0].label;
        for at in 0..launches.len() {
            match kernels.iter_mut().find(|places| label(places[0]) == label(at)) {
                Some(places) => places.push(at),
                None => kernels.push(vec![at]),
            }
        }
        let mut time = |places: &[usize]| {
            self.launch(&Vec::from_iter(places.iter().map(|&at| launches[at])), None)?;
            self.queue.time()
        };
        let overhead = (0..3).try_fold(Duration::MAX, |least, _| time(&[]).map(|empty| least.min(empty)))?;
        let mut times = vec![Duration::ZERO; launches.len()];
        for places in kernels {
            let each = time(&places)?.saturating_sub(overhead) / places.len() as u32;
            places.into_iter().for_each(|at| times[at] = each);
        }
        Ok(times)
    }
}

impl super::Queue {
    /// Runs what has gathered, and gives the time from its first submission on.
    pub(crate) fn time(&mut self) -> Result<Duration> {
        let request = self.request(&[])?;
        let started = self.busy_since().unwrap_or_else(Instant::now);
        let ticket = self.send(request)?;
        self.finish(ticket, |_| ()).map(|_| started.elapsed())
    }
}
