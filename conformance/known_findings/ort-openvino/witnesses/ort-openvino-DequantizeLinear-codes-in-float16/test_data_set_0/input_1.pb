
Bx_scaleJí