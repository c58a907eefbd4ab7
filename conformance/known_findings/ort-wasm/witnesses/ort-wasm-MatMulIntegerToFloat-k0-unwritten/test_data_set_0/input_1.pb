
Bb_scaleJ¦ 