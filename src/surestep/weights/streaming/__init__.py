"""Keep weights in host RAM, and on the GPU only those that fit or are about to be used."""
