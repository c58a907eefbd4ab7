
Binput_skip_bias_sumJ‹KoL@L£J&LbJLL~KOL;K³K