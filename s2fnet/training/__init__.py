"""A `Recipe` decides the weights, a `Trainer` takes the steps, and a `Run` lives in a folder."""
