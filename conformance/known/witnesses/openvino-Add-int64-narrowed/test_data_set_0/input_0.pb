BAJêmØiT
