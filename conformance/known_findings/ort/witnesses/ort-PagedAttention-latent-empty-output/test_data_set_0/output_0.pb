
BoutputJ g¼H8g<]?@=,:nµ
¶2µ/8s8m2C079½