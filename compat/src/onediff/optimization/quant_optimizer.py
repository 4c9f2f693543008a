from surestep_onediff.missing import quantising

quantize_model = quantising("quantize_model")
