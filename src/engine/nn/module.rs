//! Modules and their parameters.

use std::rc::Rc;

use tch::Tensor;

use super::Call;

/// A parameter's first values. They follow from the seed and its name, whatever the layout.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    Constant(f64),
    /// With mean 0 and this standard deviation.
    Normal(f64),
    /// Between this bound and its negative.
    Uniform(f64),
}

/// A weight. A clone is the same weight: give it to two modules to tie them.
#[derive(Clone)]
pub struct Param(pub(super) Rc<(Vec<i64>, Init)>);

impl Param {
    pub fn new(shape: &[i64], init: Init) -> Self {
        Self(Rc::new((shape.to_vec(), init)))
    }
}

pub(super) type Forward = Rc<dyn Fn(&Call, &[Tensor]) -> Vec<Tensor>>;

/// A node of the module tree. A clone is the same instance: put it under two parents to share it.
///
/// A module with no forward function calls its children in order. Pipeline stages are cut, and
/// ZeRO-3 gathers, between the outermost modules that have one.
#[derive(Clone)]
pub struct Module(pub(super) Rc<Parts>);

#[derive(Clone, Default)]
pub(super) struct Parts {
    pub type_name: String,
    pub params: Vec<(String, Param)>,
    pub children: Vec<(String, Module)>,
    pub forward: Option<Forward>,
}

impl Module {
    pub fn new(type_name: impl Into<String>) -> Self {
        Self(Rc::new(Parts { type_name: type_name.into(), ..Parts::default() }))
    }

    #[must_use]
    pub fn param(mut self, name: impl ToString, param: Param) -> Self {
        Rc::make_mut(&mut self.0).params.push((name.to_string(), param));
        self
    }

    #[must_use]
    pub fn child(mut self, name: impl ToString, child: Module) -> Self {
        Rc::make_mut(&mut self.0).children.push((name.to_string(), child));
        self
    }

    /// Sets the forward function of a module that takes one tensor and gives one.
    #[must_use]
    pub fn forward(self, forward: impl Fn(&Call, &Tensor) -> Tensor + 'static) -> Self {
        self.forward_many(move |call, inputs| match inputs {
            [input] => vec![forward(call, input)],
            _ => panic!("it takes one tensor and was given {}; use `forward_many`", inputs.len()),
        })
    }

    /// Sets the forward function. It may run twice for a micro-batch, so it should keep no state.
    #[must_use]
    pub fn forward_many(
        mut self,
        forward: impl Fn(&Call, &[Tensor]) -> Vec<Tensor> + 'static,
    ) -> Self {
        Rc::make_mut(&mut self.0).forward = Some(Rc::new(forward));
        self
    }
}
