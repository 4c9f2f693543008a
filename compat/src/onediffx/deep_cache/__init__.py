raise ImportError(
    "surestep has no DeepCache pipelines. Their counterpart is surestep.accelerate(pipe, step_cache=3), "
    "which this release does not have yet. Import the pipeline from diffusers, without the cache_ arguments"
)
