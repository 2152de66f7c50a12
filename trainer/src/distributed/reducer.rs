//! Starts the all-reduce of each parameter's gradient as soon as the backward pass completes it.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use tch::Tensor;

use super::communicator::{Communicator, PendingReduction};
use crate::model::parameters::Parameters;
use crate::torch::register_gradient_hook;

/// Overlaps the all-reduce of gradients with the backward pass.
pub struct GradientReducer(Arc<Mutex<ReducerState>>);

struct ReducerState {
    communicator: Box<dyn Communicator>,
    sequence_number: u64,
    /// During a step's last backward pass, the summed gradients of its earlier micro-batches. It is
    /// empty if there were none, and `None` outside that pass.
    accumulated: Option<Vec<Tensor>>,
    /// The gradients whose reductions have not started. Every rank starts them in reverse order.
    pending: Vec<Option<Tensor>>,
    in_flight: Vec<Result<PendingReduction>>,
}

impl ReducerState {
    fn start_reduction(&mut self, tensor: &Tensor) {
        self.in_flight.push(self.communicator.all_reduce(self.sequence_number, tensor));
        self.sequence_number += 1;
    }

    fn on_gradient(&mut self, index: usize, gradient: Tensor) {
        let Some(accumulated) = &self.accumulated else { return };
        // If the addition fails, `finish_step` reduces this gradient instead.
        self.pending[index] = accumulated
            .get(index)
            .map_or(Ok(gradient.shallow_clone()), |sum| sum.f_add(&gradient))
            .ok();
        while let Some(Some(complete_gradient)) = self.pending.pop_if(|last| last.is_some()) {
            self.start_reduction(&complete_gradient);
        }
    }
}

impl GradientReducer {
    /// Registers a gradient hook on each of `parameters`, which reduces through `communicator`.
    pub fn new(communicator: Box<dyn Communicator>, parameters: &Parameters) -> Self {
        let pending = parameters.named().iter().map(|_| None).collect();
        let state = Arc::new(Mutex::new(ReducerState {
            communicator,
            sequence_number: 0,
            accumulated: None,
            pending,
            in_flight: Vec::new(),
        }));
        for (index, (_, tensor)) in parameters.named().iter().enumerate() {
            let state = Self(state.clone());
            register_gradient_hook(tensor, move |gradient| {
                state.lock_state().on_gradient(index, gradient)
            });
        }
        Self(state)
    }

    fn lock_state(&self) -> MutexGuard<'_, ReducerState> {
        self.0.lock()
    }

    /// Declares that the next backward pass ends the step. `accumulated` has the summed gradients
    /// of the step's earlier micro-batches.
    pub fn begin_last_micro_batch(&self, accumulated: &[Tensor]) {
        self.lock_state().accumulated =
            Some(accumulated.iter().map(Tensor::shallow_clone).collect());
    }

    /// Completes the step's reductions, and returns `gradients` and `totals` summed over all ranks.
    pub fn finish_step(
        &self,
        gradients: &[Tensor],
        totals: &Tensor,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let state = &mut *self.lock_state();
        for tensor in gradients[..state.pending.len()].iter().rev().chain([totals]) {
            state.start_reduction(tensor);
        }
        (state.pending, state.accumulated) = (gradients.iter().map(|_| None).collect(), None);
        let mut results = state.in_flight.drain(..).rev().map(|sum| sum?());
        let totals = results.next().expect("the reduction of totals was started last")?;
        Ok((results.collect::<Result<_>>()?, totals))
    }
}

#[cfg(test)]
mod tests {
    use tch::Device;

    use super::*;
    use crate::distributed::communicator::MessageId;

    /// Records the values that it reduces, and simulates two ranks with equal gradients.
    struct MockCommunicator(Arc<Mutex<Vec<f64>>>);

    impl Communicator for MockCommunicator {
        fn all_reduce(&self, _: u64, tensor: &Tensor) -> Result<PendingReduction> {
            self.0.lock().push(tensor.double_value(&[0]));
            let sum = tensor * 2.0;
            Ok(Box::new(move || Ok(sum)))
        }

        fn send_rows(&self, _: MessageId, _: &Tensor) -> Result<()> {
            unreachable!()
        }

        fn has_arrived(&self, _: MessageId) -> Result<bool> {
            unreachable!()
        }

        fn receive_rows(&self, _: MessageId, _: usize) -> Result<Tensor> {
            unreachable!()
        }
    }

    #[test]
    fn reductions_start_during_last_backward_pass_and_include_earlier_micro_batches() {
        let mut parameters = Parameters::new(Device::Cpu);
        let started = Arc::default();
        let [first, last] = [2.0, 3.0]
            .map(|value| parameters.add_uniform(value.to_string(), &[1], value..value).unwrap());
        let overlap =
            GradientReducer::new(Box::new(MockCommunicator(Arc::clone(&started))), &parameters);
        let backward =
            || parameters.compute_gradients(&(first.square() * &last).sum(None)).unwrap();
        let accumulated = backward();
        assert!(started.lock().is_empty());
        overlap.begin_last_micro_batch(&accumulated);
        let gradients = backward();
        assert_eq!(*started.lock(), [8.0, 24.0], "the last parameter is reduced first");
        let (sums, totals) = overlap.finish_step(&gradients, &Tensor::from_slice(&[5.0])).unwrap();
        assert_eq!(
            Vec::from_iter(sums.iter().chain([&totals]).map(|sum| sum.double_value(&[0]))),
            [48.0, 16.0, 10.0]
        );
    }
}
