from surestep_onediff.missing import quantising

quantize = quantising("quantize")
