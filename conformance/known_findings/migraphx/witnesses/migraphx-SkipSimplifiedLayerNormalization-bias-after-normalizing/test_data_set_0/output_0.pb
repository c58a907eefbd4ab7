BoutputJI{¿Ñ]ö½a©m?÷…ç¿
3?>