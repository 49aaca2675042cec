"""The job's models: their module tree, and which module made each autograd node."""
