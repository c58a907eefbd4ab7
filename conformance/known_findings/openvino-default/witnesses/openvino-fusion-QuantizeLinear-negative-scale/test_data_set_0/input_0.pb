BxJ
C¿¹„˜šrt›z