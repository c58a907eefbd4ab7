Bzero_pointsJªZ
