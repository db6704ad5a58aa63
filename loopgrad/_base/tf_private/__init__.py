"""Every private TensorFlow name that loopgrad uses, each with the reason that no public one will do."""
