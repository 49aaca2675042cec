//! A module tree with its data and its loss.

use std::ops::Range;

use tch::{Kind, Reduction, Tensor};

use super::Module;
use super::ops::Definition;

/// One micro-batch, on the CPU. dstop moves it to the device, and float inputs to the precision.
#[derive(Default)]
pub struct Batch {
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) labels: Vec<Tensor>,
    /// The lengths of the sequences, if they are packed into one row.
    pub(crate) lengths: Vec<i64>,
}

impl Batch {
    pub fn new(inputs: Vec<Tensor>, labels: Vec<Tensor>) -> Self {
        Self { inputs, labels, lengths: Vec::new() }
    }
}

/// Why a data source failed. It ends the run.
pub type DataError = Box<dyn std::error::Error + Send + Sync>;

pub type Data = Box<dyn FnMut(Range<u64>) -> Result<Batch, DataError>>;
pub type Loss = Box<dyn Fn(&[Tensor], &[Tensor]) -> (Tensor, Tensor)>;

/// A layer of a built-in model, whose tree follows `transformers` and not the order of calls.
pub struct LayerSpec {
    /// The outermost modules that the layer calls. The first gives the layer its name.
    pub uses: Vec<String>,
    /// A module's path, and the part of its forward that this layer runs; `None` calls `uses[0]`.
    pub glue: Option<(&'static str, Definition)>,
    /// Multiply-adds per token.
    pub cost: u64,
}

/// What [`train`](crate::train) trains.
pub struct Model {
    pub(crate) root: Module,
    pub(crate) data: Data,
    pub(crate) loss: Loss,
    pub(crate) layers: Option<Vec<LayerSpec>>,
}

impl Model {
    /// `data` gets the positions of a micro-batch's samples, which count up from 0 through the
    /// run. It must give the same batch for the same positions: the first and the last stage
    /// both ask, and so does a resumed run.
    ///
    /// The loss is the cross-entropy of the first output's last dimension against the first
    /// label tensor, where −100 marks a label to ignore.
    pub fn new(
        root: Module,
        data: impl FnMut(Range<u64>) -> Result<Batch, DataError> + 'static,
    ) -> Self {
        Self { root, data: Box::new(data), loss: Box::new(cross_entropy), layers: None }
    }

    /// Sets the loss: from outputs and labels to its sum and the number of terms in that sum, as
    /// two scalars. A step's loss is the total of the sums over the total of the numbers.
    #[must_use]
    pub fn loss(
        mut self,
        loss: impl Fn(&[Tensor], &[Tensor]) -> (Tensor, Tensor) + 'static,
    ) -> Self {
        self.loss = Box::new(loss);
        self
    }
}

fn cross_entropy(outputs: &[Tensor], labels: &[Tensor]) -> (Tensor, Tensor) {
    const IGNORED: i64 = -100;
    let ([logits, ..], [labels, ..]) = (outputs, labels) else {
        panic!("cross-entropy needs an output and a label tensor; see `Model::loss`");
    };
    let (logits, labels) = (logits.flatten(0, -2).to_kind(Kind::Float), labels.flatten(0, -1));
    let sum = logits.cross_entropy_loss::<Tensor>(&labels, None, Reduction::Sum, IGNORED, 0.0);
    (sum, labels.ne(IGNORED).sum(Kind::Int64))
}
