//! MorphGL's scheduler: the fraction of the steps that the device samples.
//!
//! With a fraction `g`, a step takes the longest of `(1 - g)·host`, `transfer` and
//! `model + g·device`, unless the queue is too short to hide one of the host's batches. The
//! smallest near-optimal `g` is taken.

/// The weight of a new observation in each moving average.
const SMOOTHING: f64 = 0.1;
const CANDIDATE_COUNT: u32 = 64;
/// A fraction is near-optimal if its step time is within this factor of the best.
const TOLERANCE: f64 = 1.01;
/// The host always gets steps that take this fraction of the run, so that its time stays known.
const PROBE_FRACTION: f64 = 0.005;

/// A timed stage of one step.
#[derive(Clone, Copy)]
pub enum Stage {
    /// Sampling on one host thread.
    HostSampling,
    /// Sampling on the device.
    DeviceSampling,
    /// Copying rows to the device.
    Transfer,
    /// The entire step, excluding any wait for the host. Sampling on the device slows it.
    Step,
}

/// Assigns steps to the host or the device, from the measured stage times.
#[derive(Default)]
pub struct Scheduler {
    fixed_fraction: Option<f64>,
    /// The host's sampling threads.
    pub builder_count: usize,
    /// The steps that are assigned ahead of the model's.
    queue_length: usize,
    /// A moving average for each stage.
    mean_seconds: [Option<f64>; 4],
    /// The fraction that those times were measured at.
    recent_fraction: f64,
    /// The accumulated fraction of a step that has not yet been assigned to the device. It stays
    /// below one.
    credit: f64,
}

impl Scheduler {
    /// Creates a scheduler. With `fixed_fraction`, the measurements are ignored.
    pub fn new(fixed_fraction: Option<f64>, builder_count: usize, queue_length: usize) -> Self {
        Self { fixed_fraction, builder_count, queue_length, ..Self::default() }
    }

    /// Adds a measurement of `seconds` to the moving average of `stage`.
    pub fn record_time(&mut self, stage: Stage, seconds: f64) {
        // The host may have few steps, so each of them weighs more.
        let weight = match stage {
            Stage::HostSampling => SMOOTHING + 0.8 * self.recent_fraction,
            _ => SMOOTHING,
        };
        let mean = self.mean_seconds[stage as usize].get_or_insert(seconds);
        // A stall, such as the first use of a kernel, says little about the next step.
        *mean = if seconds < *mean / 4.0 {
            *mean / 2.0
        } else {
            *mean + weight * (seconds.min(3.0 * *mean) - *mean)
        };
    }

    fn choose_fraction(&self) -> f64 {
        let [Some(host), device, transfer, Some(step)] = self.mean_seconds else { return 0.5 };
        let device = device.unwrap_or(step);
        let model = (step - self.recent_fraction * device).max(0.0);
        let queue_length = self.queue_length as f64;
        let predict_seconds = |fraction: f64| {
            let unstalled = ((1.0 - fraction) * host / self.builder_count as f64)
                .max(transfer.unwrap_or(0.0))
                .max(model + fraction * device);
            // The queued steps wait together, however many of them are the host's.
            let stall = (host - (queue_length - 2.0) * unstalled).max(0.0);
            unstalled + (1.0 - fraction).min(1.0 / queue_length) * stall
        };
        let max_fraction = (1.0 - PROBE_FRACTION * step / host).max(0.0);
        let mut fractions = (0..=CANDIDATE_COUNT)
            .map(|index| (f64::from(index) / f64::from(CANDIDATE_COUNT)).min(max_fraction));
        let best_seconds = fractions.clone().map(predict_seconds).fold(f64::MAX, f64::min);
        fractions
            .find(|&fraction| predict_seconds(fraction) <= TOLERANCE * best_seconds)
            .unwrap_or(0.0)
    }

    /// Returns whether the device samples the next step. Its steps are spread evenly, so that
    /// neither side runs out of work.
    pub fn assign_to_device(&mut self) -> bool {
        let fraction = self.fixed_fraction.unwrap_or_else(|| self.choose_fraction());
        self.recent_fraction += SMOOTHING * (fraction - self.recent_fraction);
        self.credit += fraction;
        let is_due = self.credit >= 1.0;
        self.credit -= f64::from(is_due);
        is_due
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use bpb_sampling::random::uniform_index;

    use super::*;

    const BUILDER_COUNT: usize = 4;
    const QUEUE_LENGTH: usize = 3 * BUILDER_COUNT + 4;
    const STEP_COUNT: u64 = 2000;
    /// The number of steps whose rows may be on the device at once.
    const DEVICE_SLOT_COUNT: usize = 3;

    /// The mean time that each stage takes per step, in arbitrary units.
    #[derive(Clone, Copy, Debug)]
    struct Scenario {
        /// The sampling time with all of the host's builders busy.
        host_time: f64,
        device_time: f64,
        transfer_time: f64,
        model_time: f64,
        /// The factor by which `host_time` grows halfway through the run.
        host_slowdown: usize,
    }

    /// The progress of one stage of one step.
    struct Progress {
        remaining_work: f64,
        elapsed_time: f64,
    }

    impl Progress {
        fn is_complete(&self) -> bool {
            self.remaining_work <= 0.0
        }
    }

    struct SimulatedStep {
        is_on_device: bool,
        sampling: Progress,
        transfer: Progress,
        model: Progress,
    }

    impl SimulatedStep {
        /// Creates the step at `index`, whose times differ from the means by up to a quarter.
        fn new(scenario: Scenario, index: u64, is_on_device: bool) -> Self {
            let slowdown = if index > STEP_COUNT / 2 { scenario.host_slowdown } else { 1 };
            let builder_time = scenario.host_time * (slowdown * BUILDER_COUNT) as f64;
            let add_noise = |stage_index, mean_time: f64| Progress {
                remaining_work: mean_time * (75 + uniform_index(index, stage_index, 51)) as f64
                    / 100.0,
                elapsed_time: 0.0,
            };
            Self {
                is_on_device,
                sampling: add_noise(
                    0,
                    if is_on_device { scenario.device_time } else { builder_time },
                ),
                transfer: add_noise(1, scenario.transfer_time),
                model: add_noise(2, scenario.model_time),
            }
        }

        fn get_progress(&mut self, stage: Stage) -> &mut Progress {
            match stage {
                Stage::HostSampling | Stage::DeviceSampling => &mut self.sampling,
                Stage::Transfer => &mut self.transfer,
                Stage::Step => &mut self.model,
            }
        }
    }

    /// A stage that is running for the step at `queue_index`.
    struct RunningStage {
        queue_index: usize,
        stage: Stage,
        /// The work that is completed per unit of time.
        rate: f64,
    }

    /// Returns the stages that can run. Sampling and the model share the device evenly.
    fn list_running_stages(queue: &VecDeque<SimulatedStep>) -> Vec<RunningStage> {
        let list_unsampled = |is_on_device| {
            (0..queue.len()).filter(move |&index| {
                !queue[index].sampling.is_complete() && queue[index].is_on_device == is_on_device
            })
        };
        let sampling_index = list_unsampled(true).next();
        let transfer_index = (0..queue.len().min(DEVICE_SLOT_COUNT))
            .find(|&index| !queue[index].transfer.is_complete())
            .filter(|&index| queue[index].sampling.is_complete());
        let model_index = queue[0].transfer.is_complete().then_some(0);
        let device_rate = if sampling_index.is_some() && model_index.is_some() { 0.5 } else { 1.0 };
        let create_stage =
            |stage, rate| move |queue_index| RunningStage { queue_index, stage, rate };
        let host_indices = list_unsampled(false).take(BUILDER_COUNT);
        host_indices
            .map(create_stage(Stage::HostSampling, 1.0))
            .chain(sampling_index.map(create_stage(Stage::DeviceSampling, device_rate)))
            .chain(transfer_index.map(create_stage(Stage::Transfer, 1.0)))
            .chain(model_index.map(create_stage(Stage::Step, device_rate)))
            .collect()
    }

    /// Returns the time that `STEP_COUNT` steps take in a discrete-event simulation of `scenario`.
    fn simulate_run(scenario: Scenario, fixed_fraction: Option<f64>) -> f64 {
        let mut scheduler = Scheduler::new(fixed_fraction, BUILDER_COUNT, QUEUE_LENGTH);
        let mut queue = VecDeque::new();
        let mut planned_count = 0;
        let mut total_time = 0.0;
        while planned_count < STEP_COUNT || !queue.is_empty() {
            while planned_count < STEP_COUNT && queue.len() < QUEUE_LENGTH {
                queue.push_back(SimulatedStep::new(
                    scenario,
                    planned_count,
                    scheduler.assign_to_device(),
                ));
                planned_count += 1;
            }
            let running_stages = list_running_stages(&queue);
            let remaining_times = running_stages.iter().map(|running| {
                queue[running.queue_index].get_progress(running.stage).remaining_work / running.rate
            });
            let time_step = remaining_times.fold(f64::MAX, f64::min) + 1e-9;
            for RunningStage { queue_index, stage, rate } in running_stages {
                let progress = queue[queue_index].get_progress(stage);
                progress.remaining_work -= time_step * rate;
                progress.elapsed_time += time_step;
                if progress.is_complete() {
                    scheduler.record_time(stage, progress.elapsed_time);
                }
            }
            queue.pop_front_if(|step| step.model.is_complete());
            total_time += time_step;
        }
        total_time
    }

    #[test]
    fn scheduler_is_within_ten_percent_of_the_best_fixed_fraction() {
        for host_time in [2.0, 8.0, 15.0, 60.0] {
            for device_time in [0.5, 3.0, 12.0, 40.0] {
                let baseline = Scenario {
                    host_time,
                    device_time,
                    transfer_time: 1.0,
                    model_time: 4.0,
                    host_slowdown: 1,
                };
                for scenario in [
                    baseline,
                    Scenario { transfer_time: 9.0, ..baseline },
                    Scenario { model_time: 14.0, ..baseline },
                    Scenario { host_slowdown: 3, ..baseline },
                ] {
                    let best_fixed_time = (0..=20)
                        .map(|index| simulate_run(scenario, Some(f64::from(index) / 20.0)))
                        .fold(f64::MAX, f64::min);
                    let ratio = simulate_run(scenario, None) / best_fixed_time;
                    assert!(ratio <= 1.1, "the time ratio is {ratio:.2} for {scenario:?}");
                }
            }
        }
    }
}
