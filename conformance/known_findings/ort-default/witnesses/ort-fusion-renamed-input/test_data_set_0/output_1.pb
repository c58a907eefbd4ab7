Bb_made_passedJ
/V¿Àİ¿+÷¿›^@