"""The internal helpers of `StandardWorkflow`, the evaluators and the decision."""
