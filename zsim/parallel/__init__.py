"""From the `parallel` section to a mesh, a pipeline, and each pipeline rank's part of the job."""
