
BXJ½D